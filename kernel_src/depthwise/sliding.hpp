// Depthwise convolution in every direction, by a sliding window in registers and without matrix cores.
//
// A thread owns a few adjacent channels. It slides down a strip of a few columns with their filters and a window of the
// input in registers, so each step loads only the rows that are new to the window:
//
//   forward, backward data   output(r, s) = sum over (y, x) of filter(y, x) window(r + y, s + x)
//   backward weight (wgrad)  filter(y, x) += sum over (r, s) of output(r, s) window(r + y, s + x)
//
// That is an FIR filter's direct form. A tall filter's outputs may take the transposed form instead: a thread keeps only
// the new rows, and adds their products to the outputs of every step whose window has them. Those take fewer registers
// than the window, and move up a step for free, as the results of their first FMAs.
//
// `window_pixel` adds stride and padding to these indices. ckbuilder/families/depthwise/geometry.py defines strips,
// steps, tasks and outer taps, and builds the views:
//
//   view    rows             columns
//   Input   (task, channel)  (step, outer tap, window row, window column)
//   Output  (task, channel)  (step, row, column)
//   Filter  channel          (outer tap, y, x)
//
// If the outer taps do not fit in registers (`loops_over_outer_taps`), a task is one row of outputs instead, and each
// of its steps adds one outer tap to them.
#pragma once

#include "common/epilogue.hpp"
#include "depthwise/grid.hpp"

// The window's pixel that an output multiplies by a tap, on one axis. It is -1 if that pixel is always padding, or is
// one of the zeros that backward data inserts to undo a stride. The loops are unrolled, so those products cost nothing.
template <class Axis> constexpr int window_pixel(int output, int tap) {
  const int upsampled = output * Axis::stride + tap + Axis::shift, pixel = upsampled / Axis::upsampling;
  return upsampled % Axis::upsampling == 0 && pixel >= Axis::first_unpadded && pixel < Axis::end_unpadded ? pixel : -1;
}

enum class CopyTo { shared, global };

// A thread's access to the input or the output.
//
// With channels first, the rows of a small image are too short for coalesced accesses. But the block's planes (one
// channel of one image each) are contiguous, so a staged kernel copies them to or from shared memory as one run.
template <class Config, class Layout> struct Activation {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using View = typename Layout::View;
  using Planes = typename Layout::Planes;  // Rows are images, and columns are (channel, pixel).
  using Element = typename View::Element;
  using Coord = typename View::Coord;
  using Vector = Pack<Element, View::vector>;
  static constexpr int element_bytes = sizeof(Element), shared_start = Layout::shared_start;
  static constexpr int column_guard = Layout::column_guard;  // the column's index in Coord::at; -1 if it is never checked

  const Parameters& p;
  const Tile& t;
  GlobalReader<Element, View::under_2gb> reader;
  offset_t planes_offset = 0;  // where the staged planes start in the tensor

  DEVICE Activation(const Parameters& p, const Tile& t) : p(p), t(t), reader(View::data(p, t)) {}

  // The bounds check has two halves. Columns are the same for all rows of a strip, so a task checks them once, and
  // keeps a bit for each vector of a row.
  template <int vectors> DEVICE auto column_mask(const Coord& corner) const {
    conditional_t<(vectors > 32), u64, u32> mask = 0;
    UNROLL for (int i = 0; i < vectors; ++i) {
      Coord column{};
      if constexpr (column_guard >= 0)
        column.at[column_guard] = (corner + View::col(p, t, i * View::vector / Config::thread_channels)).at[column_guard];
      mask |= decltype(mask)(column_guard < 0 || View::inside(p, t, column)) << i;
    }
    return mask;
  }
  DEVICE bool row_inside(Coord coord) const {
    if constexpr (column_guard >= 0) coord.at[column_guard] = 0;
    return View::inside(p, t, coord);
  }

  DEVICE int shared_offset(offset_t offset) const { return shared_start + int(offset - planes_offset) * element_bytes; }

  DEVICE Vector load(const Coord& coord, bool valid) const {
    if constexpr (Config::is_staged) return valid ? Vector{load_shared<Vector::bytes>(shared_offset(coord.offset[0]))} : Vector{};
    else return load_operand<View>(p, t, reader, coord, valid);
  }

  // Prefetches `columns` adjacent pixels of a row, from column `first` on, into L2. The threads whose channels lie in one
  // 32-byte sector take turns at those.
  template <int first, int columns, class Mask> DEVICE void prefetch_row(const Coord& row, Mask column_mask) const {
    constexpr int sharing = math::min(math::max(32 / Vector::bytes, 1), Config::channel_vectors);
    const int own = first + u32(ChannelThreads<Config>::channel_vector()) % sharing % columns;
    const Mask valid = row_inside(row) ? column_mask >> own : 0;
    UNROLL for (int i = 0; i < columns; i += sharing)
      if (valid >> i & 1) prefetch_l2(reader.data + row.offset[0] + View::run(p, t, own + i).offset[0]);
  }

  template <class Accumulator>
  DEVICE void store(Epilogue<typename Config::Visitor>& epilogue, const Coord& coord, const typename View::Inputs& inputs,
                    const Accumulator* acc, bool is_wanted) const {
    const bool valid = is_wanted & View::inside(p, t, coord);
    if constexpr (Config::is_staged) {
      const auto result = [&](int e) { return epilogue.template visit<View>(p, t, coord, true, inputs, e, acc[e]); };
      if (valid) store_shared<Vector::bytes>(shared_offset(coord.offset[0]), Vector::of(result));
    } else if constexpr (column_guard >= 0 || Config::lead > 0) {
      // With a branch for each column, its FMAs would run one after another instead of beside those of the others.
      epilogue.template store_if<View>(valid, p, t, coord, inputs, acc);
    } else if (valid) {
      epilogue.template store<View>(p, t, coord, inputs, acc);
    }
  }

  // The rest serves staged kernels only.
  DEVICE index_t plane_pixels() const { return Planes::cols(p, t) / Config::Filter::rows(p, t); }
  DEVICE void select_image(index_t image) {
    planes_offset = (Planes::origin(p, t) + Planes::row(p, t, image) + Planes::col(p, t, t.row * plane_pixels())).offset[0];
  }

  // The whole block copies. cp.async has all of a thread's vectors in flight at once, and registers hold four.
  template <CopyTo destination> DEVICE void copy_planes() const {
    constexpr bool to_shared = destination == CopyTo::shared;
    constexpr int bytes = Planes::vector * element_bytes;
    constexpr int capacity = math::max(Config::channel_vectors * Layout::plane_capacity, 1);
    constexpr int vectors_per_thread = ceil_div(capacity, CK_THREADS * Planes::vector);
    constexpr bool is_async = to_shared && Config::has_cp_async && bytes >= 4;
    constexpr int in_flight = is_async ? vectors_per_thread : math::min(vectors_per_thread, 4);
    const int elements = math::min(Planes::cols(p, t) - t.row * plane_pixels(), Config::channel_vectors * plane_pixels());
    Element* const data = View::data(p, t) + planes_offset;
    NO_UNROLL for (int first = 0; first < vectors_per_thread; first += in_flight) {
      const auto element = [&](int i) { return ((first + i) * CK_THREADS + thread_index()) * Planes::vector; };
      Words<bytes> words[in_flight];
      UNROLL for (int i = 0; i < in_flight; ++i) {
        if (element(i) >= elements) continue;
        if constexpr (is_async) cp_async<bytes>(shared_start + element(i) * element_bytes, data + element(i), true);
        else words[i] = to_shared ? load_global<bytes>(data + element(i))
                                  : load_shared<bytes>(shared_start + element(i) * element_bytes);
      }
      UNROLL for (int i = 0; i < in_flight; ++i) {
        if (is_async || element(i) >= elements) continue;
        if constexpr (to_shared) store_shared<bytes>(shared_start + element(i) * element_bytes, words[i]);
        else store_global<bytes>(data + element(i), words[i]);
      }
    }
  }
};

template <class Config> struct SlidingWindow {
  using Parameters = typename Config::Parameters;
  using Tile = typename Config::Tile;
  using Input = Activation<Config, typename Config::Input>;
  using Output = Activation<Config, typename Config::Output>;
  using InputView = typename Input::View;
  using OutputView = typename Output::View;
  using Filter = typename Config::Filter;
  using Rows = typename Config::Rows;
  using Cols = typename Config::Cols;
  using Element = typename InputView::Element;
  using Accumulator = AccumulatorOf<Element>;
  using ThreadEpilogue = Epilogue<typename Config::Visitor>;

  static constexpr bool is_wgrad = Config::is_wgrad, loops_over_outer_taps = Config::loops_over_outer_taps;
  static constexpr int channels = Config::thread_channels, prefetch = Config::prefetch;
  static constexpr int outer_taps = Config::outer_taps, taps = outer_taps * Rows::taps * Cols::taps;  // those in registers
  static constexpr int input_vectors = Cols::span * channels / InputView::vector;                     // in a row
  static constexpr int output_vectors = Cols::outputs * channels / OutputView::vector;
  static constexpr int first_new_row = Rows::span - Rows::advance;  // A window shares its other rows with the one before.

  // A thread holds the last `held_rows` of a step's window, and the outputs of that step and of `lead` later ones.
  static constexpr int held_rows = Config::held_rows, kept_rows = held_rows - Rows::advance, lead = Config::lead;
  static_assert(lead == 0 || !is_wgrad);

  // A thread's registers. The accumulators are `Outputs`, or in wgrad `Taps`. Operands are widened to the same type.
  using Taps = Accumulator[channels][taps];
  using Window = Accumulator[outer_taps][held_rows][Cols::span * channels];
  using Outputs = Accumulator[Rows::outputs][Cols::outputs * channels];
  template <int rows> using LoadedRows = typename Input::Vector[outer_taps][rows][input_vectors];

  using Threads = ChannelThreads<Config>;
  static constexpr int channel_vectors = Config::channel_vectors, task_threads = Config::task_threads;

  // An optimisation barrier for AMD's compiler. Without it, that compiler hoists all that derives from the value out of
  // the main loop, and keeps a second copy of the window for packed FMAs. Both cost registers.
  template <class T> static DEVICE void make_opaque([[maybe_unused]] T& value) {
#if defined(__HIP__)
    value = opaque(value);
#endif
  }

  // Copies the block's filters to shared memory, with adjacent threads on adjacent taps. If each thread read its own
  // filter from global memory, no load would be coalesced.
  static DEVICE void stage_filters(const Parameters& p, const Tile& t) {
    constexpr int tap_threads = math::min(Config::filter_taps, CK_THREADS), vectors_per_pass = CK_THREADS / tap_threads;
    constexpr int copying_threads = vectors_per_pass * tap_threads;
    constexpr int passes = ceil_div(channel_vectors, vectors_per_pass), max_loads_in_flight = 24;
    constexpr int passes_in_flight = ceil_div(passes, ceil_div(passes * channels, max_loads_in_flight));
    const GlobalReader<Element, Filter::under_2gb> reader(Filter::data(p, t));
    const int valid_vectors = math::min((Filter::rows(p, t) - t.row) / channels, index_t(channel_vectors));
    NO_UNROLL for (int tap = u32(thread_index()) % tap_threads; tap < Filter::cols(p, t) && thread_index() < copying_threads;
                   tap += tap_threads)
      NO_UNROLL for (int first = u32(thread_index()) / tap_threads; first < valid_vectors; first += passes_in_flight * vectors_per_pass) {
        const auto column = Filter::origin(p, t) + Filter::col(p, t, tap);
        Pack<Element, 1> loaded[passes_in_flight][channels];
        UNROLL for (int pass = 0; pass < passes_in_flight; ++pass)
          UNROLL for (int c = 0; c < channels; ++c) {
            const int vector = first + pass * vectors_per_pass;
            const auto coord = column + Filter::row(p, t, t.row + vector * channels + c);
            loaded[pass][c] = load_operand<Filter>(p, t, reader, coord, vector < valid_vectors);
          }
        UNROLL for (int pass = 0; pass < passes_in_flight; ++pass)
          UNROLL for (int c = 0; c < channels; ++c) {
            const int vector = first + pass * vectors_per_pass;
            if (vector < valid_vectors)
              store_shared<sizeof(Element)>(filter_offset(vector, c * Config::filter_taps + tap), loaded[pass][c]);
          }
      }
    barrier();
  }
  static DEVICE int filter_offset(int vector, int element) { return vector * Config::filter_pitch + element * sizeof(Element); }

  // Reads the thread's own filters from shared memory.
  static DEVICE void read_filters(Taps& filter, int first_tap) {
    UNROLL for (int c = 0; c < channels; ++c)
      UNROLL for (int tap = 0; tap < taps; ++tap) {
        const int offset = filter_offset(Threads::channel_vector(), c * Config::filter_taps + first_tap + tap);
        filter[c][tap] = Pack<Element, 1>{load_shared<sizeof(Element)>(offset)}[0];
      }
  }

  // Wgrad's last step stores the block's split-K partial.
  static DEVICE void reduce_and_store_filters(const Parameters& p, const Tile& t, ThreadEpilogue& epilogue, const Taps& filter) {
    Threads::reduce(p, t, filter, [&](index_t channel, u32 tap, Accumulator sum) CK_INLINE {
      const auto coord = Filter::origin(p, t) + Filter::row(p, t, channel) + Filter::col(p, t, tap);
      epilogue.template store<Filter>(p, t, coord, epilogue.template load<Filter>(p, t, coord), &sum);
    });
  }

  // Loads `rows` rows of the window at `corner`, for each outer tap. Those above the task's first window are left out.
  template <int rows, class Mask>
  static DEVICE void load_rows(const Input& input, const typename Input::Coord& corner, index_t step, int first_row,
                               Mask column_mask, LoadedRows<rows>& loaded) {
    UNROLL for (int z = 0; z < outer_taps; ++z)
      UNROLL for (int r = 0; r < rows; ++r) {
        const auto row = corner + InputView::col(input.p, input.t, (z * Rows::span + first_row + r) * Cols::span);
        const bool is_in_task = first_row + r >= lead * Rows::advance || step > -lead;
        const Mask valid = is_in_task && input.row_inside(row) ? column_mask : 0;
        UNROLL for (int i = 0; i < input_vectors; ++i)
          loaded[z][r][i] = input.load(row + InputView::col(input.p, input.t, i * InputView::vector / channels), valid >> i & 1);
      }
  }

  // Shifts the window up and appends the loaded rows. The main loop is unrolled over the window's period, so the
  // compiler turns the shift into a renaming of registers.
  template <int rows> static DEVICE void push_rows(Window& window, const LoadedRows<rows>& loaded) {
    UNROLL for (int z = 0; z < outer_taps; ++z)
      UNROLL for (int r = 0; r < held_rows; ++r)
        UNROLL for (int e = 0; e < Cols::span * channels; ++e)
          window[z][r][e] = r + rows < held_rows ? window[z][r + rows][e]
                                                 : loaded[z][r + rows - held_rows][e / InputView::vector][e % InputView::vector];
  }

  // Calls body(tap, channel, pixel) for each product of the held rows that belongs to output (row, col), `later` steps on.
  template <class Body> static DEVICE void for_each_product(const Window& window, int later, int row, int col, Body body) {
    UNROLL for (int z = 0; z < outer_taps; ++z)
      UNROLL for (int y = 0; y < Rows::taps; ++y)
        UNROLL for (int x = 0; x < Cols::taps; ++x)
          UNROLL for (int c = 0; c < channels; ++c) {
            const int r = window_pixel<Rows>(row, y), s = window_pixel<Cols>(col, x);
            const int held = r + later * Rows::advance - (Rows::span - held_rows);
            if (r >= 0 && s >= 0 && held >= 0 && held < held_rows)
              body((z * Rows::taps + y) * Cols::taps + x, c, window[z][held][s * channels + c]);
          }
  }

  static DEVICE typename Output::Coord output_coord(const Output& output, const typename Output::Coord& corner, int row, int vector) {
    return corner + OutputView::col(output.p, output.t, row * Cols::outputs + vector * OutputView::vector / channels);
  }

  // The epilogue's inputs for a row are loaded before any of its stores, which could alias them.
  static DEVICE void store_outputs(const Output& output, ThreadEpilogue& epilogue, const typename Output::Coord& corner,
                                   const Outputs& outputs, bool is_wanted) {
    UNROLL for (int r = 0; r < Rows::outputs; ++r) {
      typename OutputView::Inputs inputs[output_vectors] = {};
      UNROLL for (int i = 0; i < output_vectors; ++i) {
        const auto coord = output_coord(output, corner, r, i);
        if (is_wanted && OutputView::inside(output.p, output.t, coord)) inputs[i] = epilogue.template load<OutputView>(output.p, output.t, coord);
      }
      UNROLL for (int i = 0; i < output_vectors; ++i) {
        const auto coord = output_coord(output, corner, r, i);
        output.store(epilogue, coord, inputs[i], outputs[r] + i * OutputView::vector, is_wanted);
      }
    }
  }

  // Whether any of the rows that are new to the window at `corner` is more than padding.
  static DEVICE bool has_new_pixels(const Input& input, const typename Input::Coord& corner) {
    bool inside = false;
    UNROLL for (int z = 0; z < outer_taps; ++z)
      UNROLL for (int r = first_new_row; r < Rows::span; ++r)
        inside |= input.row_inside(corner + InputView::col(input.p, input.t, (z * Rows::span + r) * Cols::span));
    return inside;
  }

  // The main loop, for one task. `view_row` is the task and the thread's first channel, as a row of the views.
  // Each step pushes the rows that have arrived into the window, starts the loads of a later step, and multiplies.
  static DEVICE void slide(const Parameters& p, const Tile& t, const Input& input, const Output& output, ThreadEpilogue& epilogue,
                           index_t view_row, Taps& filter) {
    constexpr int window_pixels = outer_taps * Rows::span * Cols::span, step_pixels = Rows::outputs * Cols::outputs;
    const auto windows = [&](index_t count) CK_INLINE { return InputView::col(p, t, count * window_pixels); };
    const auto output_steps = [&](index_t count) CK_INLINE { return OutputView::col(p, t, count * step_pixels); };
    // `input_corner` and wgrad's `dy_corner` belong to the next loads, and `output_corner` to the current step.
    typename Input::Coord input_corner = InputView::origin(p, t) + InputView::row(p, t, view_row);
    typename Output::Coord output_corner = OutputView::origin(p, t) + OutputView::row(p, t, view_row), dy_corner = output_corner;
    auto input_mask = input.template column_mask<input_vectors>(input_corner);
    auto output_mask = output.template column_mask<output_vectors>(output_corner);

    // The task has outputs in `output_end` steps. The transposed form starts `lead` steps before those, for the rows at
    // the top of the first window. It leaves out the steps at either end that would multiply only padding.
    index_t output_end = loops_over_outer_taps ? Filter::cols(p, t) / taps : Config::task_steps(p), step = -lead, end = output_end;
    if constexpr (lead > 0) {
      NO_UNROLL while (output_end > 0 && !OutputView::inside(p, t, output_corner + output_steps(output_end - 1))) --output_end;
      if (output_end == 0) return;
      end = output_end;
      NO_UNROLL while (end > math::max(output_end - lead, index_t(0)) && !has_new_pixels(input, input_corner + windows(end - 1))) --end;
      NO_UNROLL while (step < 0 && !has_new_pixels(input, input_corner - windows(-step))) ++step;
      input_corner = input_corner - windows(-step);
      output_corner = output_corner - output_steps(-step);
    }

    Window window = {};
    Outputs outputs[lead + 1] = {};
    LoadedRows<Rows::advance> prefetched[prefetch];
    typename Output::Vector prefetched_dy[prefetch][output_vectors];

    // Starts a step's loads into one set of registers. Steps from `end` on load zeros, which avoids a branch.
    const auto load = [&](index_t step, int set, index_t end) CK_INLINE {
      load_rows<Rows::advance>(input, loops_over_outer_taps ? input_corner + windows(step) : input_corner, step, first_new_row,
                               step < end ? input_mask : 0, prefetched[set]);
      if constexpr (!loops_over_outer_taps) input_corner = input_corner + windows(1);
      if constexpr (is_wgrad) {
        const auto valid = step < end && output.row_inside(dy_corner) ? output_mask : 0;
        UNROLL for (int i = 0; i < output_vectors; ++i)
          prefetched_dy[set][i] = output.load(output_coord(output, dy_corner, 0, i), valid >> i & 1);
        dy_corner = dy_corner + output_steps(1);
      }
    };

    // Registers hold too few loads to cover DRAM's latency, so the new row of a step further `ahead` is prefetched into L2.
    // A strip takes the columns in the middle of its window, and its neighbours take the rest.
    const auto prefetch_to_l2 = [&](index_t step, int ahead) CK_INLINE {
      const auto row = input_corner + InputView::col(p, t, ahead * window_pixels + first_new_row * Cols::span);
      input.template prefetch_row<(Cols::span - Cols::advance) / 2, Cols::advance>(row, step + ahead < end ? input_mask : 0);
    };

    // The prologue loads the rows that every later window inherits from the one before, and fills the pipeline.
    LoadedRows<math::max(kept_rows, 1)> top_rows;
    if constexpr (kept_rows > 0) load_rows<kept_rows>(input, input_corner, 0, 0, input_mask, top_rows);
    UNROLL for (int i = 0; i < prefetch; ++i) load(step + i, i, end);
    UNROLL for (int ahead = 0; ahead < Config::l2_prefetch; ++ahead) prefetch_to_l2(step + prefetch, ahead);
    if constexpr (kept_rows > 0) push_rows<kept_rows>(window, top_rows);

    // Shifts the held outputs by a step. The new ones start as zeros, or in wgrad as dy.
    const auto push_outputs = [&](int set) CK_INLINE {
      UNROLL for (int r = 0; r < Rows::outputs; ++r)
        UNROLL for (int e = 0; e < Cols::outputs * channels; ++e) {
          UNROLL for (int later = 0; later < lead; ++later) outputs[later][r][e] = outputs[later + 1][r][e];
          if constexpr (is_wgrad) outputs[lead][r][e] = prefetched_dy[set][e / OutputView::vector][e % OutputView::vector];
          else outputs[lead][r][e] = 0;
        }
    };

    const auto advance = [&](int set) CK_INLINE {
      make_opaque(input_corner.offset[0]);
      make_opaque(output_corner.offset[0]);
      make_opaque(input_mask);
      make_opaque(output_mask);
      push_rows<Rows::advance>(window, prefetched[set]);
      if constexpr (loops_over_outer_taps) read_filters(filter, step * taps);
      else push_outputs(set);
      // ptxas tracks all these loads with one scoreboard, so a wait for the last step's would also wait for the new ones,
      // and no FMAs would hide them. A false dependency pins the new loads behind that wait:
      // end | (sign(task_steps) & arrived) equals end, since no count is negative, but ptxas cannot know that.
      constexpr int first_loaded = math::min(Cols::first_unpadded * channels / InputView::vector, input_vectors - 1);
      constexpr int sign_bit = 8 * sizeof(index_t) - 1;
      const u32 arrived = prefetched[set][outer_taps - 1][0][first_loaded].word[0];
      load(step + prefetch, set, Config::pins_loads ? end | (Config::task_steps(p) >> sign_bit & arrived) : end);
      if constexpr (Config::l2_prefetch > 0) prefetch_to_l2(step + prefetch + 1, Config::l2_prefetch - 1);
    };

    const auto multiply = [&]() CK_INLINE {
      UNROLL for (int later = 0; later <= lead; ++later)
        UNROLL for (int r = 0; r < Rows::outputs; ++r)
          UNROLL for (int s = 0; s < Cols::outputs; ++s) {
            Accumulator* const values = outputs[later][r] + s * channels;
            // A dy past the image's edge is skipped. Multiplying by its zero would turn an infinite pixel into NaN.
            if (is_wgrad && !(output_mask >> (s * channels / OutputView::vector) & 1)) continue;
            for_each_product(window, later, r, s, [&](int tap, int c, Accumulator pixel) CK_INLINE {
              if constexpr (is_wgrad) multiply_add(filter[c][tap], values[c], pixel);
              else multiply_add(values[c], filter[c][tap], pixel);
            });
          }
      UNROLL for (int c = 0; c < channels; ++c) {
        if constexpr (is_wgrad) {
          UNROLL for (int tap = 0; tap < taps; ++tap) make_opaque(filter[c][tap]);
        } else {
          UNROLL for (Outputs& each : outputs)
            UNROLL for (int e = 0; e < step_pixels; ++e) make_opaque(each[e / Cols::outputs][e % Cols::outputs * channels + c]);
        }
      }
    };

    const auto finish_step = [&]() CK_INLINE {
      if constexpr (!loops_over_outer_taps) {
        if constexpr (!is_wgrad) store_outputs(output, epilogue, output_corner, outputs[0], lead == 0 || step >= 0);
        output_corner = output_corner + output_steps(1);
      }
      ++step;
    };

    // A task ends after its last step, or at the bottom of the image.
    const auto take_step = [&](auto i) CK_INLINE {
      if (step >= end) return false;
      advance(i.value % prefetch);
#if defined(__CUDACC_RTC__)
      if constexpr (Config::pins_loads) __syncwarp(__activemask());  // This stops ptxas sinking the loads past the branch.
#endif
      if (lead == 0 && !OutputView::inside(p, t, output_corner)) return false;
      multiply();
      finish_step();
      return true;
    };
    // NVRTC 13.0 would leave a plain inner loop rolled here, and the prefetched rows in memory.
    NO_UNROLL while (static_all<Config::unroll>(take_step)) {}
    if constexpr (loops_over_outer_taps) store_outputs(output, epilogue, output_corner, outputs[0], true);
    if constexpr (lead > 0) {  // The last outputs' remaining rows are padding.
      NO_UNROLL while (step < output_end) {
        push_outputs(0);
        finish_step();
      }
    }
  }

  static DEVICE void run(const Parameters& p) {
    if (block_index() >= Config::blocks(p)) return;
    grid_dependency_wait_and_launch();
    const Tile t = locate_channel_tile<Config>(p);
    const index_t channel = t.row + Threads::channel_vector() * channels;
    const bool is_active = thread_index() < channel_vectors * task_threads && Threads::task_thread() < Config::tasks_per_iteration(p) &&
                           channel < Filter::rows(p, t);
    const index_t first = t.split * Config::block_iterations(p);
    const index_t end = math::min(first + Config::block_iterations(p), Config::iterations(p));

    // In a staged kernel, iteration i takes image i.
    Input input(p, t);
    Output output(p, t);
    const auto stage_image = [&](index_t image) CK_INLINE {
      input.select_image(image);
      input.template copy_planes<CopyTo::shared>();
      if constexpr (is_wgrad) {
        output.select_image(image);
        output.template copy_planes<CopyTo::shared>();
      }
      cp_async_commit_group();
    };
    if constexpr (Config::is_staged) stage_image(first);

    Taps filter = {};
    if constexpr (!is_wgrad) stage_filters(p, t);
    if (!is_wgrad && !loops_over_outer_taps && is_active) read_filters(filter, 0);

    // To the epilogue, all of the block's tasks are one tile.
    ThreadEpilogue epilogue;
    epilogue.begin_tile(p, t);
    NO_UNROLL for (index_t iteration = first; iteration < end; ++iteration) {
      if constexpr (Config::is_staged) {
        output.select_image(iteration);
        cp_async_wait_group<0>();
        barrier();
      }
      const index_t task = iteration * Config::tasks_per_iteration(p) + Threads::task_thread();
      if (is_active && task < Config::tasks(p)) slide(p, t, input, output, epilogue, task * Filter::rows(p, t) + channel, filter);
      if constexpr (Config::is_staged) {  // The next image's loads overlap this one's stores.
        barrier();
        if (iteration + 1 < end) stage_image(iteration + 1);
        if constexpr (!is_wgrad) output.template copy_planes<CopyTo::global>();
      }
    }
    if constexpr (is_wgrad) reduce_and_store_filters(p, t, epilogue, filter);
    epilogue.end_tile(p, t);
  }
};
