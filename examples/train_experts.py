"""A mixture of experts, trained across ranks, that outlives one of them.

    allsum run -n 3 --keep-going examples/train_experts.py --kill-rank 1

Every rank has the router, and some of the experts. Now and then each saves its experts. When a rank dies, the survivors
keep their own as they are, and read the lost ones from that checkpoint.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import torch

import allsum
from allsum.integrations import torch as ops

EXPERTS, CHOSEN, WIDTH, TOKENS = 6, 2, 16, 64
SAVE_EVERY, LEARNING_RATE = 20, 0.5


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


TRUTH = normal(0, 2, WIDTH, WIDTH) / WIDTH**0.5


def loss_of(comm, router, experts, placement, step):
    """The target is one of two linear maps, by the sign of the first input."""
    x = normal(step * comm.size + comm.rank + 100, TOKENS, WIDTH)
    target = torch.where(x[:, :1] > 0, x @ TRUTH[0], x @ TRUTH[1])
    logits, ids = (x @ router).topk(CHOSEN)
    rows, route = ops.dispatch(comm, x, ids, EXPERTS, placement=placement)
    outputs = ops.grouped_linear(rows, torch.stack([experts[expert] for expert in route.experts]), route.offsets)
    return (ops.combine(comm, outputs, route, logits.softmax(1)) - target).square().sum(1).mean()


def save(folder, experts):
    for expert, weight in experts.items():
        torch.save(weight, folder / f"{expert}.part")
        os.replace(folder / f"{expert}.part", folder / f"{expert}.pt")  # a rank may die while it writes


def recover(comm, folder, step, router, experts):
    """A rank can die when only some survivors have finished a step, so they take the router of the furthest."""
    states = comm.all_gather_object((step, router, list(experts)))
    step, router, _ = max(states, key=lambda state: state[0])
    owners = {expert: rank for rank, (*_, own) in enumerate(states) for expert in own}
    for index, expert in enumerate(lost := [expert for expert in range(EXPERTS) if expert not in owners]):
        owners[expert] = index % comm.size
        if owners[expert] == comm.rank:
            experts[expert] = torch.load(folder / f"{expert}.pt")
    if comm.rank == 0:
        print(f"step {step}: {comm.size} ranks go on, with experts {lost} from the checkpoint")
    return step, router, [owners[expert] for expert in range(EXPERTS)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--kill-rank", type=int, help="this rank kills itself halfway")
    parser.add_argument("--folder", type=Path, help="for checkpoints. All ranks must see it. The default is a new one")
    options = parser.parse_args()

    comm = allsum.init(device="cpu")
    if comm.size > EXPERTS:
        raise SystemExit(f"this example has experts for {EXPERTS} ranks")
    folder = options.folder or Path(comm.broadcast_object(tempfile.mkdtemp() if comm.rank == 0 else None))
    doomed, placement = comm.rank == options.kill_rank, [expert % comm.size for expert in range(EXPERTS)]
    experts = {e: torch.zeros(WIDTH, WIDTH, requires_grad=True) for e in range(EXPERTS) if placement[e] == comm.rank}
    step, router = 0, (normal(1, WIDTH, EXPERTS) / 100).requires_grad_()
    while True:
        try:
            if placement is None:
                step, router, placement = recover(comm, folder, step, router, experts)
            while step < options.steps:
                if step % SAVE_EVERY == 0:
                    save(folder, experts)
                if doomed and step == options.steps // 2:
                    os.kill(os.getpid(), signal.SIGKILL)
                parameters = [router, *experts.values()]
                loss = loss_of(comm, router, experts, placement, step)
                gradients = list(torch.autograd.grad(loss / comm.size, parameters))
                gradients[0] = comm.all_reduce(gradients[0])  # an expert's has come from all ranks already
                with torch.no_grad():
                    for parameter, gradient in zip(parameters, gradients, strict=True):
                        parameter -= LEARNING_RATE * gradient
                step += 1
            with torch.no_grad():
                final = comm.all_reduce(loss_of(comm, router, experts, placement, step), "avg")
            break
        except (allsum.RankLostError, allsum.RankTimeoutError):
            comm, placement = comm.shrink(), None

    print(f"rank {comm.rank} of {comm.size}: experts {sorted(experts)}, loss {final:.4f}; checkpoints in {folder}")
    comm.close()


if __name__ == "__main__":
    main()
