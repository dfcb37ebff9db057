"""An unchanged torch.distributed script, on one node and on two that meet over loopback."""

from allsum.launch.job import free_port
from tests.launch.helpers import DEADLINE_SECONDS, allsum_run, summary_of, write_script

GLOO_SUM = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    print(rank, dist.get_world_size(), total.item())
"""


def lines_of(launchers):
    results = [launcher.communicate(timeout=DEADLINE_SECONDS) for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0] * len(launchers), results
    return [sorted(stdout.decode().splitlines()) for stdout, _ in results]


def test_gloo_works_and_its_victim_is_not_blamed():
    crash = """
    dist.barrier()
    if rank == 1:
        raise KeyError("missing")
    dist.all_reduce(total)
    """
    result = allsum_run("--standalone", "--nproc_per_node=2", write_script(GLOO_SUM + crash))
    assert sorted(result.stdout.splitlines()) == ["0 2 3", "1 2 3"]
    assert summary_of(result.stderr).startswith("allsum run: rank 1 ")
    assert "KeyError: 'missing'" in summary_of(result.stderr)


def test_static_nodes_form_one_world(start):
    script = write_script(GLOO_SUM + "\n    dist.destroy_process_group()")
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    assert lines_of([start(*flags, "--node-rank", node, script) for node in (1, 0)]) == [["1 2 3"], ["0 2 3"]]


def test_c10d_nodes_number_themselves_and_agree_on_rank_0s_port(start):
    flags = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=job"]
    show = ["sh", "-c", "echo $RANK $WORLD_SIZE $TORCHELASTIC_RUN_ID $MASTER_ADDR $MASTER_PORT"]
    first, second = lines_of([start(*flags, "--nproc-per-node", ranks, *show) for ranks in (1, 2)])
    port = first[0].split()[-1]
    assert sorted(first + second) == [f"{rank} 3 job 127.0.0.1 {port}" for rank in range(3)]


def test_c10d_takes_any_node_rank_and_counts_each_role_apart(start):
    flags = ["--nnodes=3", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.9"]
    show = ["sh", "-c", "echo $RANK $ROLE_NAME $ROLE_RANK $ROLE_WORLD_SIZE $MASTER_ADDR"]
    nodes = ["--node-rank=7 --role=b", "--node-rank=0 --role=a -N2 --rdzv-conf=is_host=1", "--node-rank=7 --role=b"]
    lines = lines_of([start(*flags, "--rdzv-conf=is_host=0", *node.split(), *show) for node in nodes])
    places = ["0 a 0 2", "1 a 1 2", "2 b 0 2", "3 b 1 2"]
    assert sorted(line for node in lines for line in node) == [f"{place} 127.0.0.9" for place in places]


def test_a_node_that_waits_in_vain_says_so():
    endpoint = f"127.0.0.1:{free_port()}"
    result = allsum_run(
        "--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--rdzv-conf=join_timeout=1", "true"
    )
    assert result.returncode == 1
    assert summary_of(result.stderr).startswith(f"allsum run: the 2 nodes did not meet at {endpoint} within 1 s")
