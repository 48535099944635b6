// The integer method's decoder: one step of a row, as bytes, with a run of 16 codes (or 8 codes of
// 8 bits) in each 32-bit lane. x86 multiplies unsigned bytes, and Arm signed ones.
#pragma once

#include "cpu/kernels/byte_dots.h"
#include "cpu/kernels/matrix.h"

namespace jax_gemv::cpu::JAX_GEMV_ISA {

// Which run a lane gets. This order costs the fewest shuffles for planes of 4 and 8 bits.
constexpr int RunOf(int lane, int lanes) { return UnzipPieces<0>(lane, lanes) / 2; }

// The word of a 1-bit plane that holds that run, in the lane's own half of the register.
constexpr int WordOf(int lane, int lanes) {
  return RunOf(lane, lanes) / 2 + (lane < lanes / 2 ? 0 : lanes / 2);
}

// Four bytes for each run, from memory's order into the lanes'.
JAX_GEMV_INLINE Words LoadRuns(const void* from) {
#ifdef JAX_GEMV_AVX2
  // Measured: on a Zen 3, a shuffle across the register's halves takes as long as three within.
  const Words halves[2] = {LoadRepeated<16>(from),
                           LoadRepeated<16>(static_cast<const std::byte*>(from) + 16)};
  return Words(_mm256_shuffle_pd(__m256d(halves[0]), __m256d(halves[1]), 0b1100));
#else
  return Shuffle<RunOf>(Load<Words>(from), Load<Words>(from));
#endif
}

template <Packing F, Values kValues>
class RunCodes {
 public:
  // The registers that the runs fill: a run's two words of 8-bit codes, or else the even and then
  // the odd elements of each of its two octets.
  static constexpr int kCount = LowBits(F) == 8 ? 2 : 4;

  // By how much a byte exceeds the value that it stands for.
  JAX_GEMV_INLINE static uint32_t Bias(const Format& format) {
    if (kValue == Value::kFromTable) return kIsSigned ? 0 : kValues == Values::kByte ? 128 : 16;
    return kIsFlipped ? 128 : format.bias;
  }

  // From each lane's words of the two planes. `second` says which half of a 1-bit word it takes.
  JAX_GEMV_INLINE RunCodes(const Words* low, Words high, bool second, const Format& format)
      : words_{low[0], low[LowBits(F) > 2]}, extra_(high), shifts_(Splat(2U * second)) {
    LoadTable(format);
  }

  JAX_GEMV_INLINE RunCodes(Place place, const Format& format) : shifts_{} {
    JAX_GEMV_UNROLL
    for (int i = 0; i < kLanes<float>; ++i) shifts_[i] = RunOf(i, kLanes<float>) % 2 * 2;
    if constexpr (LowBits(F) == 1) {
      words_[0] = BitWords(place.low);
    } else if constexpr (LowBits(F) == 2) {
      words_[0] = LoadRuns(place.low);
    } else {
      const auto a = Load<Floats>(place.low);
      const auto b = Load<Floats>(place.low + kRegisterBytes);
      words_[0] = Words(Shuffle<UnzipPieces<0>>(a, b));
      words_[1] = Words(Shuffle<UnzipPieces<1>>(a, b));
    }
    if constexpr (HighBits(F) == 2) extra_ = LoadRuns(place.high);
    if constexpr (HighBits(F) == 1) extra_ = BitWords(place.high);
    LoadTable(format);
  }

  JAX_GEMV_INLINE Words operator[](int i) const {
    if constexpr (LowBits(F) == 8) {
      return words_[i] ^ (kIsFlipped ? 0x80808080 : 0);
    } else {
      const int octet = i / 2;
      const int nibble = i % 2 * 4;
      if constexpr (LowBits(F) == 4 && HighBits(F) > 0) {
        // Swaps the odd elements' low bits with the even elements' high bits.
        const Words high = HighOctet(octet) & ((1 << HighBits(F)) - 1) * 0x11111111;
        const Words change = (words_[octet] >> 4 ^ high) & 0x0f0f0f0f;
        return nibble == 0 ? words_[octet] ^ change << 4 : high ^ change;
      } else if constexpr (LowBits(F) == 4) {
        const Words codes = Nibbles(words_[octet], nibble);
        return kValue == Value::kFromTable ? LookUp(extra_, codes) : codes;
      } else if constexpr (LowBits(F) == 1) {
        return words_[0] >> (shifts_ + octet + nibble) & 0x01010101;
      } else {
        Words codes = words_[0] >> 2 * octet;
        if (HighBits(F) == 0) return codes >> nibble & 0x03030303;
        codes = (codes & 0x33333333) | (HighOctet(octet) & 0x11111111) << 2;
        return codes >> nibble & 0x0f0f0f0f;
      }
    }
  }

 private:
  static constexpr Value kValue = TraitsOf(F).value;
  static constexpr bool kIsSigned = kRegisterBytes == 16;
  static constexpr bool kIsFlipped = F == (kIsSigned ? Packing::kUint8 : Packing::kInt8);

  JAX_GEMV_INLINE void LoadTable(const Format& format) {
    if constexpr (kValue == Value::kFromTable) {
      extra_ = Words(Vec<uint8_t>(LoadRepeated<16>(format.table)) + uint8_t(Bias(format)));
    }
  }

  // Only Arm shifts single bytes, which saves it the mask.
  JAX_GEMV_INLINE static Words Nibbles(Words bytes, int shift) {
    return kIsSigned && shift > 0 ? Words(Vec<uint8_t>(bytes) >> 4) : bytes >> shift & 0x0f0f0f0f;
  }

  JAX_GEMV_INLINE static Words BitWords(const std::byte* plane) {
    const auto words = Floats(LoadRepeated<kRegisterBytes / 2>(plane));
    return Words(Shuffle<WordOf>(words, words));
  }

  // With an octet's high bits at the bottom of each nibble. Two runs share a word of single bits.
  JAX_GEMV_INLINE Words HighOctet(int octet) const {
    if (HighBits(F) == 2) return extra_ >> 2 * octet;
    return extra_ >> (shifts_ + octet);
  }

  Words words_[2];
  Words extra_;   // The high bits, or the table.
  Words shifts_;  // Of single bits.
};

}  // namespace jax_gemv::cpu::JAX_GEMV_ISA
