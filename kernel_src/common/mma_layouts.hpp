// Which lane holds which element of a matrix instruction's operands, for D[m][n] += sum over k of A[m][k] B[n][k].
//
// A lane reads a fragment of whole 16-byte chunks from row `line` of each operand: chunk `chunk`, and if it needs more,
// those `groups` further on. It feeds them to as many instructions as it takes. That permutes k, but alike for A and B.
// `row` and `k` say where the hardware takes element e of one instruction's operand from; the host's model uses them.
#pragma once

#include "core/numbers.hpp"

template <int side, int lane_groups> struct SquareLanes {
  static constexpr int rows = side, cols = side, accumulators = side * side / CK_WAVE;
  static constexpr int groups = lane_groups;  // sets of lanes that hold different k
  static constexpr int run = 1;               // how many adjacent columns a lane holds in adjacent accumulators
  static constexpr bool by_ldmatrix = false;
  static DEVICE int a_line(int lane) { return lane % side; }
  static DEVICE int b_line(int lane) { return lane % side; }
  static DEVICE int chunk(int lane) { return lane / side % groups; }
  static DEVICE int accumulator_col(int lane, int) { return lane % side; }
  static DEVICE int row(int lane, int, int) { return lane % side; }
  // B is laid out as A is, once its lanes and elements are renumbered by these.
  static DEVICE int b_lane(int lane) { return lane; }
  static DEVICE int b_element(int e, int) { return e; }
};

// MFMA: each set of `side` lanes holds the next run of K. Any other order of K that A and B share gives the same sums.
template <int side> struct Cdna : SquareLanes<side, 64 / side> {
  template <class Element> static DEVICE int k(int lane, int e, int per_lane) { return lane / side * per_lane + e; }
  static DEVICE int accumulator_row(int lane, int r) { return 8 * (r / 4) + 4 * (lane / side) + r % 4; }
};

// The fp64 MFMA deals the result's rows to the sets of lanes one by one, where the others deal four at a time.
template <int side> struct CdnaFp64 : Cdna<side> {
  static DEVICE int accumulator_row(int lane, int r) { return 4 * r + lane / side; }
};

// WMMA on RDNA3: the second half of the wave repeats the first half's operands.
template <int side> struct Rdna3 : SquareLanes<side, 1> {
  template <class Element> static DEVICE int k(int, int e, int) { return e; }
  static DEVICE int accumulator_row(int lane, int r) { return 2 * r + lane / side; }
};

// WMMA on RDNA4: the halves of the wave alternate along K, each taking 8 bytes at a time.
template <int side> struct Rdna4 : SquareLanes<side, 2> {
  template <class Element> static DEVICE int k(int lane, int e, int) {
    constexpr int run = 8 / sizeof(Element);
    return 2 * run * (e / run) + run * (lane / side) + e % run;
  }
  static DEVICE int accumulator_row(int lane, int r) { return 8 * (lane / side) + r; }
};

// Two m16n8 mma.sync instructions side by side. Each lane gives ldmatrix the address of one line.
template <int side> struct MmaSync : SquareLanes<side, 2> {
  static constexpr int run = 2;
  static constexpr bool by_ldmatrix = true;
  static DEVICE int row(int lane, int e, int per_lane) { return lane / 4 + 8 * (e / (per_lane / 4) % 2); }
  template <class Element> static DEVICE int k(int lane, int e, int per_lane) {
    const int per_word = per_lane / 4;
    return (e / per_word / 2 * 4 + lane % 4) * per_word + e % per_word;
  }
  // Each instruction wants B in adjacent registers, so the two middle matrices of ldmatrix change places.
  static DEVICE int b_lane(int lane) { return lane % 8 + lane / 8 % 2 * 16 + lane / 16 * 8; }
  static DEVICE int b_element(int e, int per_lane) {
    const int per_word = per_lane / 4, word = e / per_word;
    return (word % 2 * 2 + word / 2) * per_word + e % per_word;
  }
  static DEVICE int accumulator_row(int lane, int r) { return lane / 4 + 8 * (r / 2 % 2); }
  static DEVICE int accumulator_col(int lane, int r) { return 8 * (r / 4) + 2 * (lane % 4) + r % 2; }
};
