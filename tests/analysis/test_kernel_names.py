"""Names as libraries and public reports have them, shortened."""

import json
from pathlib import Path

import pytest

from fitprof.analysis.traces.analyse import analyse_with_work

TENSOR_CORES = """
nvjet_tst_192x192_64x4_2x1_v_bz_coopB_TNN
sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n_tilesize128x128x32_warpgroupsize1x1x1_execute_kernel
cutlass3x_sm100_tensorop_s64x256x32gemm_f8_f8_f32_f16_f16_64x256x128_1x1x1_0_tnn_align4
_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIN34MainloopSm90TmaGmmaWarpSpecialized
cutlass::device_kernel<GemmUniversal<cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_SS>>
cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<>>>
pytorch_flash::flash_bwd_dq_dk_dv_loop_seqk_parallel_kernel<>
cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16_knob_26
fmha_cutlassF_bf16_aligned_64x128_rf_sm80
triton_tem_fused_addmm_0
deep_gemm::sm100_fp8_gemm_1d1d_impl<>
Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x256x64_MI16x16x1_SN
ck_tile::kentry<ck_tile::FmhaFwdKernel<>>
attn_fwd
cutlass::device_kernel<dpsk::grouped_gemm::cuda::fp8_ptp128c::GemmKernel>
bwd_kernel_dk_dv
"""
PLAIN_MATRIX = """
sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4
cutlass3x_sm100_simt_sgemm_f32_f32_f32_f32_f32_64x64x16_1x1x1_3_tnn_align1
ampere_sgemm_128x64_nn
"""
COMMUNICATION = """
ncclDevKernel_AllReduce_Sum_f32_RING_LL
mscclKernel_Sum_hip_bfloat16_Simple_false
multimem_all_reduce_kernel<c10::BFloat16,16>
two_shot_all_reduce_kernel_inplace
c10d::symmetric_memory::barrier_kernel
nvshmemi_signal_wait_until_on_stream_kernel
deep_ep::intranode::combine<__nv_bfloat16,8,768,4096>
vllm::cross_device_reduce_1stage<__nv_bfloat16,2>
userbuffers_fp16_sum_inplace_gpu_rw_ag
oneccl_allreduce_pcie
dpsk::ep::internode::dispatch<false,8,false,8>
"""
NEITHER = """
triton_poi_fused_convolution_relu_2
triton_red_fused__scaled_dot_product_flash_attention_one_shot_all_reduce_addmm_7
triton_poi_fused_fmha_gemm_0
pytorch_flash::flash_bwd_convert_dq_kernel<>
at::native::reduce_kernel<512,1>
at::native::_scatter_gather_elementwise_kernel<128,8>
"""
KINDS = {"tensor": TENSOR_CORES, "plain": PLAIN_MATRIX, "talk": COMMUNICATION, "none": NEITHER}


def figures(*events):
    rows = [
        {"ph": "X", "cat": category, "name": name, "ts": start, "dur": length, "tid": thread}
        for category, name, start, length, thread in events
    ]
    Path("trace.json").write_text(json.dumps({"traceEvents": rows}))
    return analyse_with_work(Path("trace.json")).figures


@pytest.mark.parametrize("kind", KINDS)
def test_each_kernel_counts_as_its_kind_alone(kind):
    for name in KINDS[kind].split():
        found = figures(("kernel", name, 0, 1, 7))
        keys = ("tensor_core_share", "plain_matrix_us", "communication_us")
        assert [found[key] for key in keys] == [kind == each for each in list(KINDS)[:3]], name


def test_gloos_collectives_on_the_host_are_communication():
    found = figures(
        ("cpu_op", "aten::mm", 0, 30, 1),
        ("user_annotation", "gloo:all_reduce", 20, 50, 2),
        ("cpu_op", "aten::copy_", 40, 20, 2),
    )
    assert (found["communication_us"], found["exposed_communication_us"]) == (50, 40)
