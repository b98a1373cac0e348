"""What a kernel does, by its name, which is all that a trace tells of its instructions."""

import re
from functools import lru_cache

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
    r"|^igemm_\w+_gtcx"
)
_MATMUL = re.compile(r"gemm|conv(?!ert)|cudnn.*(grad|winograd|relu)|[dw]grad|fprop|Cijk", re.I)
_EIGHT_BITS = re.compile(r"fp[48]|e4m3|e5m2|e2m1|float8", re.I)  # only tensor cores multiply these
# The families that multiply on the ordinary cores.
_ORDINARY_CORES = re.compile(
    r"(?<![a-z])g?[sdczh](gemm|cudnn)|ffma|simt|gem[mv]k1|gemmSN|^Cijk|depthwise|winograd|naive_conv"
    r"|(implicit|precomputed)_convolve|[dw]grad\w*_engine|conv2d_(grouped_direct|c1_k1)|miopenSp3"
)
# Families whose names say when they multiply matrices.
_FAMILIES = re.compile(
    r"at::(native|cuda)|at_cuda_detail|_ZN2at6native|^triton_|(cub|thrust|rocprim|cudnn|c10)::"
    r"|^(void )?(cudnn|cublas|MIOpen|gemv|splitKreduce|nchw|nhwc|fft)|elementwise"
    r"|multi_tensor_apply|batched_transpose|SubTensorOp"
    r"|anonymous namespace\)::(softmax|cunn_|layer_norm)|gemv|bn_(fw|bw)"
)
_COMMUNICATION = re.compile(
    r"^(void )?[nr]ccl|[nr]ccl(\w*Kernel|_extension)|msccl|oneccl|^(hccl|hcom_)|nvshmem"
    r"|_on_stream_kernel|symmetric_memory::|multimem_|(one|two)_shot_(all_)?reduce|userbuffers_"
    r"|cross_device_reduce|allreduce_fusion|((deep|hybrid)_|::)ep::(?!.*epilogue)"
    r"|int(er|ra)node(_ll)?::|pplx::|all_?(to_?|2)all|moe_?a2a",
    re.IGNORECASE,
)
_SYNC = re.compile(
    r"^(cuda|hip|cu)(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$"
)


def synchronises(name: str) -> bool:
    """Whether a call of the device's runtime waits for the device."""
    return bool(_SYNC.search(name))


@lru_cache(4096)
def on_tensor_cores(name: str) -> bool | None:
    """None for a name that does not tell, such as that of a matmul kernel of unknown make."""
    if _NOT_MATMUL.search(name) or communicates(name):
        return False
    multiplies = _MATMUL.search(name)
    if _TENSOR_CORES.search(name) or (multiplies and _EIGHT_BITS.search(name)):
        return True
    known = _ORDINARY_CORES.search(name) or (_FAMILIES.search(name) and "gemm" not in name.lower())
    return False if known else None


def multiplies_without_tensor_cores(name: str) -> bool:
    multiplies = _MATMUL.search(name) and not _NOT_MATMUL.search(name)
    return bool(multiplies and _ORDINARY_CORES.search(name) and on_tensor_cores(name) is False)


@lru_cache(4096)
def communicates(name: str) -> bool:
    return bool(_COMMUNICATION.search(name)) and not _NOT_MATMUL.search(name)


def on_host(name: str) -> bool:
    """Whether a range on a thread of the host is a collective that runs there."""
    return name.startswith(("gloo:", "mpi:")) and not name.startswith(("gloo::", "mpi::"))
