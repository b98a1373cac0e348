"""Devices' dense peaks: without sparsity, with float32 accumulation, and for one die of an MI250.

The figures in gpus.csv are the vendors', read from copies and not from their own documents. The
data-centre cards up to the B200, the RTX 3090, 4080, 4090, 5090 and A6000, the MI250 and the MI300X
agree with published tables that quote them. The others were read from:

- A10G: a table that quotes AWS's datasheet. Lightning's table has the A10's figures instead.
- L40: a reseller's copy of the datasheet, and Lightning's table.
- H800: three public tables for 16 bits. Its other figures are the matching H100's.
- GH200: a transcript of NVIDIA's datasheet 3773000, which rounds the H100's figures.
- GB200 and GB300: a transcript of NVIDIA's datasheet 3384703, Verda's table, and torchtitan's.
- B300: a copy of NVIDIA's HGX table, Verda's table, and torchtitan's.
- RTX 6000 Ada: a transcript of the datasheet, and gpumap's table.
- MI325X: two public tables, one of them Hugging Face's.

The memory bandwidths of the A100, H100, B200, MI250X and MI300 agree with torch's own table.
"""

from fitprof.estimator.devices import gpu_table

_DTYPES = {"32": "float32", "16": "float16", "bf16": "bfloat16"}


def peak_flops(device_name: str, precision: str, tf32: bool) -> float | None:
    """None for an unknown device, a MIG slice, or a precision that the table lacks."""
    gpu = gpu_table.of_device(device_name)
    return gpu.peak(_DTYPES.get(precision.partition("-")[0], ""), tf32) if gpu else None
