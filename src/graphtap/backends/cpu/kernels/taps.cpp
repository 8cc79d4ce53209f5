#include "taps.h"

#include "gemm.h"

namespace gt {
namespace {

constexpr int64_t kBlockFloats = 48 * 1024;  // of inputs and outputs, which every tap passes over

// Outputs along one axis that meet the same taps, and whose inputs lie at equal distances. A
// transposed convolution has as many such series as its stride, and any other has one.
struct Series {
  int64_t first, step, count, input_step;
};

// Where a tap reads for the first output of each series.
struct Shift {
  int64_t tap, along[kAxes];
};

// Outputs that are a series along each axis. Its pixels are counted through the whole batch.
class Lattice {
 public:
  Lattice(const Taps& taps, bool transposed, int64_t number) : taps_(taps) {
    for (int d = kAxes - 1; d >= 0; --d) {
      const Axis& axis = taps.axes[d];
      const int64_t step = transposed ? axis.stride : 1, first = number % step;
      series_[d] = {first, step, ceil_div(axis.outputs - first, step), axis.stride / step};
      number /= step;
    }
    Shift* const shifts = scratch<Shift>(kOffsetsSlot, taps.count());
    for (int64_t tap = 0; tap < taps.count(); ++tap)
      shift_count_ += find_shift(tap, transposed, shifts[shift_count_]);
    shifts_ = shifts;
    float* const zeros = scratch(kInputSlot, taps.in.channels);
    fill(zeros, 0, taps.in.channels);
    zeros_ = (reinterpret_cast<intptr_t>(zeros) - reinterpret_cast<intptr_t>(taps.in.data)) / 4;
  }

  int64_t pixels() const {
    return taps_.in.batch * series_[0].count * series_[1].count * series_[2].count;
  }
  int64_t shift_count() const { return shift_count_; }
  int64_t tap(int64_t shift) const { return shifts_[shift].tap; }

  // For each shift, the offset of each pixel's input. In the padding it is that of some zeros.
  const int64_t* inputs(Range block) const {
    int64_t* const table = scratch<int64_t>(kRowsSlot, shift_count_ * block.size());
    each_run(block, [&](int64_t done, int64_t length, int64_t image, const int64_t* at) {
      for (int64_t shift = 0; shift < shift_count_; ++shift)
        list_inputs(table + shift * block.size() + done, length, image, at, shifts_[shift].along);
    });
    return table;
  }

  // The offset of each pixel in the dense output.
  const int64_t* outputs(Range block) const {
    int64_t* const table = scratch<int64_t>(kWeightSlot, block.size());
    each_run(block, [&](int64_t done, int64_t length, int64_t pixel, const int64_t* at) {
      for (int d = 0; d < kAxes; ++d)
        pixel = pixel * taps_.axes[d].outputs + series_[d].first + at[d] * series_[d].step;
      strided_offsets(table + done, length, series_[2].step * taps_.filters, pixel * taps_.filters);
    });
    return table;
  }

 private:
  // False if the tap does not reach these outputs.
  bool find_shift(int64_t tap, bool transposed, Shift& shift) const {
    shift.tap = tap;
    for (int d = kAxes - 1; d >= 0; --d) {
      const Axis& axis = taps_.axes[d];
      const int64_t reach = axis.input(0, tap % axis.taps), back = series_[d].first - reach;
      if (transposed && back % axis.stride) return false;
      shift.along[d] = transposed ? back / axis.stride : reach;
      tap /= axis.taps;
    }
    return true;
  }

  // Calls visit(pixels before it, length, image, position) for each run along the last axis.
  template <class Visit>
  GT_INLINE void each_run(Range block, Visit visit) const {
    int64_t at[kAxes], image = block.begin;
    for (int d = kAxes - 1; d >= 0; --d)
      at[d] = image % series_[d].count, image /= series_[d].count;
    for (int64_t done = 0, length; done < block.size(); done += length) {
      length = least(series_[2].count - at[2], block.size() - done);
      visit(done, length, image, at);
      at[2] = 0;
      if (++at[1] == series_[1].count) at[1] = 0, ++at[0];
      if (at[0] == series_[0].count) at[0] = 0, ++image;
    }
  }

  void list_inputs(int64_t* table, int64_t length, int64_t image, const int64_t* at,
                   const int64_t* shift) const {
    const Volume& in = taps_.in;
    const int64_t z = at[0] * series_[0].input_step + shift[0],
                  y = at[1] * series_[1].input_step + shift[1];
    const bool has_row = z >= 0 && z < in.sizes[0] && y >= 0 && y < in.sizes[1];
    const int64_t row = image * in.batch_stride + z * in.strides[0] + y * in.strides[1];
    const int64_t width = has_row ? in.sizes[2] : 0, step = series_[2].input_step,
                  stride = in.strides[2], zeros = zeros_;
    for (int64_t i = 0, x = at[2] * step + shift[2]; i < length; ++i, x += step)
      table[i] = x >= 0 && x < width ? row + x * stride : zeros;
  }

  const Taps& taps_;
  Series series_[kAxes];
  const Shift* shifts_;
  int64_t shift_count_ = 0, zeros_;
};

int64_t block_size(const Taps& taps, int64_t pixels) {
  const int64_t fitting = kBlockFloats / (taps.in.channels + taps.filters);
  return even_block(pixels, most(taps.is_depthwise() ? 32 : 192, least(fitting, 512)), kTileRows);
}

// Both of these store results[pixel][filter] for the block's pixels, and these columns.
void multiply_block(const Taps& taps, const Lattice& lattice, const float* weights, Range block,
                    Range cols, float* results) {
  const int64_t channels = taps.in.channels / taps.groups, filters = taps.filters / taps.groups;
  const int64_t* const inputs = lattice.inputs(block);
  for (int64_t group = cols.begin / filters; group * filters < cols.end; ++group) {
    const Range own = {most(cols.begin - group * filters, 0),
                       least(cols.end - group * filters, filters)};
    Product product = {{},      {}, results + group * filters, taps.filters, lattice.pixels(),
                       filters, 0};
    if (lattice.shift_count() == 0) compute(product, {0, block.size()}, own, Epilogue());
    product.depth = channels;
    for (int64_t shift = 0; shift < lattice.shift_count(); ++shift) {
      const int64_t matrix = lattice.tap(shift) * taps.groups + group;
      product.a = {taps.in.data + group * channels, 0, 1, inputs + shift * block.size()};
      product.b = {weights + matrix * channels * filters, filters, 1};
      product.accumulate = shift > 0;
      compute(product, {0, block.size()}, own, Epilogue());
    }
  }
}

void scale_block(const Taps& taps, const Lattice& lattice, const float* weights, Range block,
                 Range cols, float* results) {
  constexpr int kTogether = kTileRows;  // pixels. `results` has room for whole tiles.
  const int64_t* const inputs = lattice.inputs(block);
  const int64_t count = block.size(), shifts = lattice.shift_count(), width = taps.filters;
  for (int64_t pixel = 0; pixel < count; pixel += kTogether) {
    const int64_t last = count - 1 - pixel;
    for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
      const int lanes = lanes_for(cols.end - col);
      const float* const data = taps.in.data + col;
      Vec sums[kTogether] = {};
      for (int64_t shift = 0; shift < shifts; ++shift) {
        const Vec weight = load(weights + lattice.tap(shift) * width + col, lanes);
        const int64_t* const offsets = inputs + shift * count + pixel;
        GT_UNROLL for (int p = 0; p < kTogether; ++p) sums[p] =
            fma(load(data + offsets[least(p, last)], lanes), weight, sums[p]);
      }
      GT_UNROLL for (int p = 0; p < kTogether; ++p)
          store(results + (pixel + p) * width + col, sums[p], lanes);
    }
  }
}

// Returns whether they are finite.
bool scatter(const float* results, int64_t width, const int64_t* places, int64_t count, Range cols,
             float* out) {
  IVec has_nan = {};
  for (int64_t pixel = 0; pixel < count; ++pixel) {
    for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
      const int lanes = lanes_for(cols.end - col);
      const Vec result = load(results + pixel * width + col, lanes);
      has_nan |= result * 0 != 0;
      store(out + places[pixel] + col, result, lanes);
    }
  }
  return !any(has_nan);
}

// What a block of pixels contributes to the gradient of the weights.
struct Terms {
  const int64_t* inputs;
  const float* gradient;
  int64_t count;
  bool accumulate;
};

// Both of these compute one thread's share of sums[tap][group][channel][filter].
void add_products(const Taps& taps, const Terms& terms, float* sums, int thread, int threads) {
  const int64_t channels = taps.in.channels / taps.groups, filters = taps.filters / taps.groups;
  for_items(taps.count() * taps.groups, thread, threads, [&](int64_t item, int part, int parts) {
    const int64_t tap = item / taps.groups, group = item % taps.groups;
    const Lhs a = {taps.in.data + group * channels, 1, 0, nullptr,
                   terms.inputs + tap * terms.count};
    const Rhs b = {terms.gradient + group * filters, taps.filters, 1};
    const Portion own = share_grid(channels, 1, filters, part, parts);
    compute({a, b, sums + item * channels * filters, filters, channels, filters, terms.count,
             terms.accumulate},
            own.rows, own.cols, Epilogue());
  });
}

void add_scaled(const Taps& taps, const Terms& terms, float* sums, int thread, int threads) {
  const auto [inputs, gradient, count, accumulate] = terms;
  constexpr int kTogether = 9;  // taps
  const int64_t width = taps.filters;
  const Range cols = share(width, thread, threads, kStrip);
  for (int64_t tap = 0; tap < taps.count(); tap += kTogether) {
    const int64_t* offsets[kTogether];
    GT_UNROLL for (int t = 0; t < kTogether; ++t) offsets[t] =
        inputs + least(tap + t, taps.count() - 1) * count;
    for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
      const int lanes = lanes_for(cols.end - col);
      const float* const data = taps.in.data + col;
      Vec totals[kTogether] = {};
      for (int64_t pixel = 0; pixel < count; ++pixel) {
        const Vec factor = load(gradient + pixel * width + col, lanes);
        GT_UNROLL for (int t = 0; t < kTogether; ++t) totals[t] =
            fma(load(data + offsets[t][pixel], lanes), factor, totals[t]);
      }
      GT_UNROLL for (int t = 0; t < kTogether; ++t) {
        if (tap + t >= taps.count()) break;
        float* const sum = sums + (tap + t) * width + col;
        store(sum, accumulate ? load(sum, lanes) + totals[t] : totals[t], lanes);
      }
    }
  }
}

}  // namespace

bool convolve_taps(const Taps& taps, bool transposed, const float* weights, float* out, int thread,
                   int threads) {
  const auto compute_block = taps.is_depthwise() ? scale_block : multiply_block;
  int64_t lattices = 1;
  for (const Axis& axis : taps.axes) lattices *= transposed ? axis.stride : 1;
  bool is_good = true;
  for (int64_t number = 0; number < lattices; ++number) {
    const Lattice lattice(taps, transposed, number);
    const Portion own = share_grid(lattice.pixels(), 1, taps.filters, thread, threads);
    const int64_t step = block_size(taps, own.rows.size());
    float* const results = scratch(kOutputSlot, round_up(step, kTileRows) * taps.filters);
    for (int64_t pixel = own.rows.begin; pixel < own.rows.end && !own.cols.empty(); pixel += step) {
      const Range block = own.rows.piece(pixel, step);
      compute_block(taps, lattice, weights, block, own.cols, results);
      is_good &=
          scatter(results, taps.filters, lattice.outputs(block), block.size(), own.cols, out);
    }
  }
  return is_good;
}

void tap_gradients(const Taps& taps, const float* gradient, float* sums, int64_t parts, int thread,
                   int threads) {
  const auto add_block = taps.is_depthwise() ? add_scaled : add_products;
  const int64_t size = taps.count() * taps.in.channels / taps.groups * taps.filters;
  const Lattice lattice(taps, false, 0);
  for_items(parts, thread, threads, [&](int64_t part, int member, int members) {
    const Range pixels = share(lattice.pixels(), part, parts);
    const int64_t step = block_size(taps, pixels.size());
    // A part with no pixels still has its sums set.
    for (int64_t pixel = pixels.begin; pixel == pixels.begin || pixel < pixels.end; pixel += step) {
      const Range block = pixels.piece(pixel, step);
      const Terms terms = {lattice.inputs(block), gradient + pixel * taps.filters, block.size(),
                           pixel > pixels.begin};
      add_block(taps, terms, sums + part * size, member, members);
    }
  });
}

}  // namespace gt
