#include "device/cuda/tensor_map.h"

#include "core/arithmetic.h"
#include "core/check.h"
#include "device/cuda/runtime.h"

namespace halfbyte::cuda {
namespace {

struct MapShape {
  CUtensorMapDataType type;
  std::uint32_t rank;
  std::array<cuuint64_t, 4> sizes;
  std::array<cuuint64_t, 3> stride_bytes;
  std::array<cuuint32_t, 4> box;
  CUtensorMapSwizzle swizzle;
};

CUtensorMap encode(Device device, const void* data, const MapShape& shape) {
  const DeviceScope scope(device);
  static const auto encoder = HALFBYTE_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  constexpr std::array<cuuint32_t, 4> kEveryElement{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encoder(&map, shape.type, shape.rank, const_cast<void*>(data), shape.sizes.data(),
                                  shape.stride_bytes.data(), shape.box.data(), kEveryElement.data(),
                                  CU_TENSOR_MAP_INTERLEAVE_NONE, shape.swizzle,
                                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) fail<DeviceError>("CUDA failed while describing a tensor: error ", status);
  return map;
}

}  // namespace

CUtensorMap swizzled_matrix_map(const TensorView& matrix, int box_rows) {
  const int element_bytes = size_of(matrix.dtype);
  const auto rows = static_cast<cuuint64_t>(matrix.shape[0]);
  const auto columns = static_cast<cuuint64_t>(matrix.shape[1]);
  // The stride of a single row means nothing, but must still be valid.
  const cuuint64_t stride =
      rows > 1 ? matrix.strides[0] * element_bytes : round_up(columns * element_bytes, 16);
  return encode(matrix.device, matrix.data,
                {element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                 2,
                 {columns, rows},
                 {stride},
                 {128U / element_bytes, static_cast<cuuint32_t>(box_rows)},
                 CU_TENSOR_MAP_SWIZZLE_128B});
}

CUtensorMap swizzled_blocks_map(const TensorView& blocks) {
  const auto size = [&](int axis) { return static_cast<cuuint64_t>(blocks.shape[axis]); };
  // The stride of an axis of one means nothing, but must still be valid.
  const auto stride = [&](int axis) {
    return static_cast<cuuint64_t>(size(axis) > 1 ? blocks.strides[axis] * 2 : 16);
  };
  return encode(blocks.device, blocks.data,
                {CU_TENSOR_MAP_DATA_TYPE_UINT16,
                 4,
                 {size(3), size(2), size(1), size(0)},
                 {stride(2), stride(1), stride(0)},
                 {64, static_cast<cuuint32_t>(size(2)), 1, 1},
                 CU_TENSOR_MAP_SWIZZLE_128B});
}

CUtensorMap word_array_map(Device device, const void* data, std::array<std::uint64_t, 3> sizes,
                           std::array<std::uint32_t, 3> box) {
  return encode(device, data,
                {CU_TENSOR_MAP_DATA_TYPE_UINT64,
                 3,
                 {sizes[0], sizes[1], sizes[2]},
                 {sizes[0] * 8, sizes[0] * sizes[1] * 8},
                 {box[0], box[1], box[2]},
                 CU_TENSOR_MAP_SWIZZLE_NONE});
}

}  // namespace halfbyte::cuda
