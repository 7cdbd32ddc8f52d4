#pragma once

// The formats of safetensors checkpoints, whose codes are plain floats or integers.

#include "formats/decoding.h"

namespace tandem {

struct Bf16Format : Packed<32, 0, 64> {
  static constexpr const char* kName = "BF16";
  static constexpr bool kIsFloat = true;
  template <class Row>
  TANDEM_INLINE static float value(const Row& row, int column) {
    return float_of(field<16>(row, 0, column) << 16);
  }
};

struct F16Format : Packed<32, 0, 64> {
  static constexpr const char* kName = "F16";
  static constexpr bool kIsFloat = true;
  template <class Row>
  TANDEM_INLINE static float value(const Row& row, int column) {
    return f16_field(row, 0, column);
  }
};

struct F32Format : Packed<32, 0, 128> {
  static constexpr const char* kName = "F32";
  static constexpr bool kIsFloat = true;
  template <class Row>
  TANDEM_INLINE static float value(const Row& row, int column) {
    return float_of(row[column]);
  }
};

struct E4m3Codes {};

template <Trailer Scales>
struct E4m3Format : Packed<32, 0, 32, Scales>, E4m3Codes {
  static constexpr const char* kName = "FP8";
  static constexpr bool kIsFloat = true;
  template <class Row>
  TANDEM_INLINE static float value(const Row& row, int column) {
    return decode_e4m3(field<8>(row, 0, column));
  }
};

using Fp8Format = E4m3Format<Trailer::kPanelScales>;
using Fp8RowsFormat = E4m3Format<Trailer::kRowScales>;

// An E8M0 scale for each block of each row.
struct Mxfp8Format : Packed<32, 1, 32>, E4m3Codes {
  static constexpr const char* kName = "FP8";
  static constexpr bool kIsFloat = true;
  template <class Row>
  TANDEM_INLINE static float value(const Row& row, int column) {
    return decode_e4m3(field<8>(row, kLeadWords + kBlockWords * row.block, column));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return Row::from_e8m0(field<8>(row, 0, row.block));
  }
};

// Twice an E2M1 value is an integer.
template <int LeadBytes, Trailer Scales>
struct E2m1Format : Packed<32, LeadBytes, 16, Scales> {
  static constexpr int kZero = 12;
  static constexpr int kReach = 12;
  static constexpr float kStep = 0.5F;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return Row::look_up({0x181412100f0e0d0c, 0x00040608090a0b0c}, nibble_quad(row, LeadBytes + 4 * row.block, half, i));
  }
};

struct Mxfp4Format : E2m1Format<1, Trailer::kNone> {
  static constexpr const char* kName = "MXFP4";
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return Row::from_e8m0(field<8>(row, 0, row.block));
  }
};

// An E4M3 scale for each half block, and the tensor's global scale in the trailer.
struct Nvfp4Format : E2m1Format<2, Trailer::kRowScales> {
  static constexpr const char* kName = "NVFP4";
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    const auto code = field<8>(row, 0, 2 * row.block + half);
    // Adding the sign bit carries it into FP16's. That type's bias is larger by 8.
    return Row::from_f16((code + (code & 0x80)) << 7) * (row.trailing_scale() * 256);
  }
};

// Offset binary.
template <int LeadBytes, Trailer Scales = Trailer::kNone>
struct NibbleFormat : Packed<32, LeadBytes, 16, Scales> {
  static constexpr int kZero = 8;
  static constexpr int kReach = 8;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return nibble_quad(row, LeadBytes + 4 * row.block, half, i);
  }
};

// A BF16 scale for each block.
struct Int4Format : NibbleFormat<2> {
  static constexpr const char* kName = "INT4";
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return Row::from_bits(field<16>(row, 0, row.block) << 16);
  }
};

struct Int4RowsFormat : NibbleFormat<0, Trailer::kRowScales> {
  static constexpr const char* kName = "INT4";
};

// Two's complement.
template <int LeadBytes, Trailer Scales = Trailer::kNone>
struct ByteFormat : Packed<32, LeadBytes, 32, Scales> {
  static constexpr int kZero = 128;
  static constexpr int kReach = 128;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return row[LeadBytes + 8 * row.block + 4 * half + i] ^ 0x80808080;
  }
};

struct Int8RowsFormat : ByteFormat<0, Trailer::kRowScales> {
  static constexpr const char* kName = "INT8";
};

}  // namespace tandem
