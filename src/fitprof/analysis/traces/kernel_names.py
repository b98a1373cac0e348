"""What a kernel does, by its name, which is all that a trace tells of its instructions."""

import re

# Inductor names these after the operators around them, such as a convolution or an all-reduce.
_NOT_MATMUL = re.compile(
    r"^triton_(poi|red|per|for|spl)_"
    # The helpers of attention kernels, and changes of layout.
    r"|convert_d(q|kv)|dot_do_o|SumOdO|Bwd(Pre|Post)process|FwdCombine|splitkv_combine|reorder"
)
# Tile shapes and families, of cuBLAS, cuDNN, CUTLASS, FlashAttention, Triton, DeepGEMM and ROCm.
_TENSOR_CORES = re.compile(
    r"[hsid](884|1688|16816|8816|16832)|[hiwg]mma|[GU](MMA|mma)|tensorop|tensor\d+x\d+|nvjet"
    r"|xmma(?!.*ffma)|flash_(fwd|bwd)|FlashAtt(n|ention)|[fF]mha|FMHA|_sdpa_|^triton_(tem_|b?mm)"
    r"|deep_gemm::sm\d|_MI\d+x\d+|Custom_Cijk|mfma|xdl|attn_(fwd|bwd)|bwd_kernel_(dk_dv|dq|fuse)"
)
_MATMUL = re.compile(r"gemm|conv(?!ert)|cudnn.*(grad|winograd|relu)|[dw]grad|fprop|Cijk", re.I)
_COMMUNICATION = re.compile(
    r"^(void )?[nr]ccl|[nr]ccl(\w*Kernel|_extension)|msccl|oneccl|^(hccl|hcom_)|nvshmem"
    r"|_on_stream_kernel|symmetric_memory::|multimem_|(one|two)_shot_(all_)?reduce|userbuffers_"
    r"|cross_device_reduce|allreduce_fusion|(deep|hybrid)_ep::(?!.*epilogue)",
    re.IGNORECASE,
)
_SYNC = re.compile(
    r"^(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$"
)


def synchronises(name: str) -> bool:
    """Whether a call of the device's runtime waits for the device."""
    return bool(_SYNC.search(name))


def on_tensor_cores(name: str) -> bool:
    return bool(_TENSOR_CORES.search(name)) and not _NOT_MATMUL.search(name)


def multiplies_matrices(name: str) -> bool:
    return bool(_MATMUL.search(name)) and not _NOT_MATMUL.search(name)


def communicates(name: str) -> bool:
    return bool(_COMMUNICATION.search(name)) and not _NOT_MATMUL.search(name)


def on_host(name: str) -> bool:
    """Whether a range on a thread of the host is a collective that runs there."""
    return name.startswith(("gloo:", "mpi:")) and not name.startswith(("gloo::", "mpi::"))
