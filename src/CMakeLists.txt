# cmake/sources.cmake says what each kind of file is compiled for.
halfbyte_sources(halfbyte
  HOST cache/checks.cpp cache/device_tables.cpp cache/kv_cache.cpp cache/model_cache.cpp cache/page_book.cpp
    cache/page_pool.cpp
    cache/prefix_cache.cpp cache/prefix_index.cpp core/check.cpp core/free_memory.cpp core/region.cpp core/runtime.cpp
    core/tensor.cpp core/tensor_checks.cpp engine/adjustments.cpp engine/engine.cpp engine/generation.cpp
    engine/job.cpp engine/limits.cpp engine/loop.cpp engine/model.cpp engine/requests.cpp engine/runner.cpp
    engine/sampler.cpp engine/scheduler.cpp engine/worker.cpp models/decoder.cpp
    models/blockwise.cpp models/calibration.cpp models/decoder_config.cpp models/decoder_quantizer.cpp models/decoder_steps.cpp
    models/decoder_layers.cpp models/decoder_weights.cpp models/options.cpp models/plan.cpp models/rope.cpp models/rwkv.cpp
    models/rwkv_quantizer.cpp models/rwkv_state.cpp
    models/rwkv_weights.cpp models/weight_checks.cpp models/world_tokenizer.cpp
    ops/reference.cpp ops/sequences.cpp quantize/awq.cpp quantize/float_matrix.cpp quantize/gptq.cpp
    quantize/device_matrix.cpp quantize/factors.cpp quantize/moments.cpp
    quantize/grid.cpp quantize/rounding.cpp quantize/scores.cpp quantize/svd.cpp quantize/svdq_rounding.cpp
    quantize/svdquant.cpp weights/awq.cpp weights/compressed_tensors.cpp weights/fields.cpp
    weights/float_weights.cpp weights/gptq.cpp
    weights/code_reader.cpp weights/join.cpp weights/matrix.cpp weights/nunchaku.cpp
    weights/nunchaku_writer.cpp weights/parsed.cpp
    weights/slice.cpp weights/stored.cpp weights/writers.cpp device/cpu/isa.cpp device/cpu/threads.cpp
    device/cpu/weight_memory.cpp
  CUDA_HOST device/cuda/graph.cpp device/cuda/launch.cpp device/cuda/memory.cpp device/cuda/runtime.cpp
    device/cuda/tensor_map.cpp
  SIMD quantize/cpu/kernels.cpp
  CUDA quantize/cuda/kernels.cu)
set_source_files_properties(device/cuda/runtime.cpp TARGET_DIRECTORY halfbyte PROPERTIES
  COMPILE_DEFINITIONS HALFBYTE_CUDA_ARCHITECTURES="${HALFBYTE_CUDA_TARGET_TEXT}")

foreach(operator IN ITEMS act_quant attention dense_gemm elementwise gather gemm moe norm recurrence sample scale
    sparse_ffn vecquant)
  add_subdirectory(ops/${operator})
endforeach()
