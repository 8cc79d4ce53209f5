#include "bands.h"

namespace gt {
namespace {

constexpr int64_t kBandFloats = 64 * 1024;  // of all the images between stages
constexpr int64_t kBandPixels = 96;         // fewer do not repay reading the weights

int64_t row_floats(const Conv& conv) { return conv.window.x.outputs * conv.filters; }

// The rows of the input under these rows of the output.
Range rows_under(const Conv& conv, Range rows) {
  const Axis& y = conv.window.y;
  const auto input = [&](int64_t row, int64_t past) {
    return row / y.outputs * conv.in.height +
           most(0, least(y.input(row % y.outputs) + past, conv.in.height));
  };
  return {input(rows.begin, 0), input(rows.end - 1, (y.taps - 1) * y.dilation + 1)};
}

// The rows of a stage's output that are in memory.
struct Band {
  Range held = {0, 0}, fresh = {0, 0};
  int64_t dropped = 0;  // from the front, by the last move

  void move_to(Range rows) {
    dropped = rows.begin - held.begin;
    fresh = {most(rows.begin, held.end), rows.end};
    held = rows;
  }
};

// Moves each band to what the next one needs. Returns the first stage that has new rows to compute.
int advance(const Stage* stages, Band* bands, int count, Range rows) {
  int stage = count - 1;
  for (bands[stage].move_to(rows); stage > 0 && !bands[stage].fresh.empty(); --stage) {
    bands[stage - 1].move_to(rows_under(stages[stage].conv, bands[stage].fresh));
  }
  return stage;
}

}  // namespace

void in_bands(const Stage* stages, int count, int thread, int threads) {
  const Conv& last = stages[count - 1].conv;
  const Range own = share(last.rows(), thread, threads);
  if (own.empty()) return;
  int64_t floats = 1;
  for (int i = 0; i < count - 1; ++i) floats += stages[i].conv.rows() * row_floats(stages[i].conv);
  const int64_t limit =
      most(kBandFloats * last.rows() / floats, ceil_div(kBandPixels, last.window.x.outputs));
  const int64_t step = even_block(own.size(), limit);

  Band bands[kMaxStages], trial[kMaxStages];
  int64_t tallest[kMaxStages] = {}, starts[kMaxStages] = {};
  for (int64_t row = own.begin; row < own.end; row += step) {
    advance(stages, trial, count, own.piece(row, step));
    for (int i = 0; i < count; ++i) tallest[i] = most(tallest[i], trial[i].held.size());
  }
  for (int i = 1; i < count; ++i) {
    starts[i] = starts[i - 1] + round_up(tallest[i - 1] * row_floats(stages[i - 1].conv), kLanes);
  }
  float* const memory = scratch(kBandSlot, starts[count - 1] + 1);
  // Where row 0 would be.
  const auto origin = [&](int i) {
    return memory + starts[i] - bands[i].held.begin * row_floats(stages[i].conv);
  };

  for (int64_t row = own.begin; row < own.end; row += step) {
    for (int i = advance(stages, bands, count, own.piece(row, step)); i < count; ++i) {
      Conv conv = stages[i].conv;
      const Band& band = bands[i];
      if (i > 0) conv.in.data = origin(i - 1);
      if (i < count - 1) {
        float* const kept = memory + starts[i];
        copy(kept, kept + band.dropped * row_floats(conv),
             (band.fresh.begin - band.held.begin) * row_floats(conv));
        conv.out = origin(i);
      }
      if (!band.fresh.empty()) stages[i].compute(conv, band.fresh, stages[i].epilogue);
    }
  }
}

}  // namespace gt
