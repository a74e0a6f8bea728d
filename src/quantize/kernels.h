// The linear algebra of calibration, in float32 on either device, as 16 bits are too few for a factorization.
// A GPU queues it on the default stream. The callers are trusted, and nothing is checked.
#pragma once

#include <cstdint>

#include "device/dispatch.h"
#include "halfbyte/tensor.h"

namespace halfbyte {

/// to[i, j] = row_factors[i] * column_factors[j] * (from - minus)[rows[i], columns[j]]
struct MatrixCopyCall {
  TensorView from;  ///< Floats, with any strides.
  TensorView to;    ///< Floats or uint8, with contiguous rows. It may be `from`, if that is not reordered.

  // Optional.
  TensorView minus;                        ///< Of the type and the strides of `from`.
  TensorView rows, columns;                ///< int32
  TensorView row_factors, column_factors;  ///< float32

  bool mirrored = false;      ///< `from` is symmetric, and has only its upper triangle.
  bool squared_relu = false;  ///< Is applied to the result.
};

/// c += factor * a * b, for float32 matrices. The order of the sums depends on the shapes alone.
struct MatrixProductCall {
  TensorView a;  ///< With any strides.
  TensorView b;  ///< With contiguous rows, as is c.
  TensorView c;
  float factor = 1;
  bool upper = false;  ///< What lies below c's diagonal is of no interest, and may or may not be updated.
};

/// out[i] is the sum of the squares of x's row i.
struct RowSquaresCall {
  TensorView x;    ///< Floats, with contiguous rows.
  TensorView out;  ///< float32
};

/// Solves triangle * x = b in place, a row of x at a time. All tensors but `groups` are float32.
///
/// With `weights`, each weights[k, n] + x[k, n] is rounded to its grid before the next row sees it. x is then
/// the rounded weight less the weight, and the weight is replaced by its code.
struct SubstitutionCall {
  static constexpr int kMaxRows = 64;

  TensorView triangle;  ///< [P, P], with any strides.
  TensorView x;         ///< [P, N], with contiguous rows, as are the matrices below.
  bool upper = false;   ///< Which triangle is read. The upper one begins with the last row.

  TensorView weights;  ///< [P, N]
  TensorView groups;   ///< int32 [P]: a row's place in `scales` and `zeros`.
  TensorView factors;  ///< [P]: a row's grid is its group's, divided by this.
  TensorView scales, zeros;
  float top = 0;  ///< The largest code.
};

HALFBYTE_DECLARE_KERNELS(void copy_matrix(const MatrixCopyCall& call);
                         void add_product(const MatrixProductCall& call);
                         void sum_row_squares(const RowSquaresCall& call);
                         void substitute(const SubstitutionCall& call);)

}  // namespace halfbyte
