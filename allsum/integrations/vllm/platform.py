"""vLLM's own platform for this machine, with allsum's communicator."""

from typing import Any

from allsum.errors import AllsumError
from allsum.integrations.vllm.plugin import known_interface, require_overrides

with known_interface():
    from vllm.platforms import builtin_platform_plugins
    from vllm.utils.import_utils import resolve_obj_by_qualname

    _name = builtin_platform_plugins["cuda"]() or builtin_platform_plugins["cpu"]()
    if _name is None:
        raise AllsumError("ALLSUM_VLLM is set, and vLLM runs on neither NVIDIA GPUs nor the CPU; unset it")
    VllmPlatform: Any = resolve_obj_by_qualname(_name)

    class AllsumPlatform(VllmPlatform):
        @classmethod
        def get_device_communicator_cls(cls) -> str:
            return "allsum.integrations.vllm.communicator.AllsumCommunicator"

        @classmethod
        def use_custom_op_collectives(cls) -> bool:
            return True  # or torch.compile would trace the communicator

        @classmethod
        def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
            super().apply_config_platform_defaults(vllm_config)
            passes = vllm_config.compilation_config.pass_config
            for name, is_asked, reason in [
                ("fuse_allreduce_rms", passes.fuse_allreduce_rms is True, "sends all-reduces to FlashInfer"),
                ("enable_elastic_ep", vllm_config.parallel_config.enable_elastic_ep, "needs vLLM's own communicator"),
            ]:
                if is_asked:
                    raise ValueError(f"{name} {reason}; turn it off, or unset ALLSUM_VLLM")
            passes.fuse_allreduce_rms = False

        @classmethod
        def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
            """On the CPU, vLLM would pass over the user's choice."""
            if cls.device_type != "cpu" or selected_backend is None or selected_backend.name != "CUSTOM":
                return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
            needs = attn_selector_config._asdict()
            if reasons := selected_backend.get_class().validate_configuration(device_capability=None, **needs):
                raise ValueError(f"the attention backend CUSTOM cannot run this model: {', '.join(reasons)}")
            return selected_backend.get_path()

    require_overrides(
        AllsumPlatform,
        *("get_device_communicator_cls", "use_custom_op_collectives"),
        *("apply_config_platform_defaults", "get_attn_backend_cls"),
    )
