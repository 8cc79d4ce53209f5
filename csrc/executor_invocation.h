// One call of a plan: its words, objects and arena, and what each instruction does to them.
#pragma once

#include <algorithm>
#include <bit>
#include <map>

#include "executor_torch.h"
#include "footprint.h"
#include "timesheet.h"

namespace graphtap::executor {

// What all calls of a linked plan share.
struct Code {
  std::vector<int32_t> operands;
  std::vector<Instruction> instructions;
  std::vector<int64_t> words;
  Py_ssize_t inputs = 0, temporaries = 0;
  bool calls_aten = false;
  // By run, and by the logarithm of its work. They need the GIL.
  std::map<std::pair<const Instruction*, int>, team::GrainTrials> trials;
  std::vector<Stamp> stamps;
  Footprint footprint;  // of the stamped tensors and the constants
  Ref constants;        // a tuple; null until the first call
};

class Invocation {
 public:
  // kFallBack: no input has changed, and the graph must run on ATen, which will raise if anything
  // is wrong.
  enum Outcome { kNext, kFallBack, kRaised };

  Invocation(Code& code, PyObject* statics, PyObject* const* inputs)
      : code_(code), words_(code.words), temporaries_(code.temporaries), no_grad_(code.calls_aten) {
    tables_[kInputs] = inputs;
    tables_[kStatics] = &PyTuple_GET_ITEM(statics, 0);
    tables_[kTemporaries] = temporaries_.data();
  }
  Invocation(const Invocation&) = delete;
  ~Invocation() {
    for (PyObject* object : temporaries_) Py_XDECREF(object);
  }

  // Adds each instruction's time to `seconds`, unless that is null.
  Outcome run(double* seconds) {
    const std::span<const Instruction> all = code_.instructions;
    double last = seconds ? now() : 0;
    const auto charge = [&](size_t i) {
      const double start = std::exchange(last, now());
      seconds[i] += last - start;
    };
    for (size_t i = 0, end; i < all.size(); i = end) {
      const Op op = all[i].op;
      for (end = i + 1; op == Op::kKernel && all[end].op == Op::kKernel;) ++end;
      double* const times = seconds ? seconds + i : nullptr;
      const Outcome outcome =
          op == Op::kKernel ? launch(all.subspan(i, end - i), times) : step(all[i]);
      if (outcome != kNext) return outcome;
      if (!seconds) continue;
      // The clock takes longer than most instructions, so they are charged together.
      if (op == Op::kKernel) {
        last = now();
      } else if (op == Op::kCall || op == Op::kView || op == Op::kReturn ||
                 all[end].op == Op::kKernel) {
        charge(i);
      }
    }
    return kNext;
  }

  Ref result;
  Ref records;  // of the calls that must not be made twice: a dict, or null if there have been none

 private:
  using Operands = std::span<const int32_t>;

  PyObject* object(int32_t operand) const { return tables_[operand & 3][operand >> 2]; }

  Outcome assign(int32_t operand, PyObject* value) {
    Py_XSETREF(temporaries_[operand >> 2], value);
    return value ? kNext : kRaised;
  }

  static Outcome unless(bool trouble) { return trouble ? kFallBack : kNext; }

  // A number that does not fit a word is still good enough for Python and ATen.
  static Outcome converted() {
    const bool failed = PyErr_Occurred();
    PyErr_Clear();
    return unless(failed);
  }

  Outcome step(const Instruction& instruction) {
    const Operands x = instruction.operands;
    int64_t* const w = words_.data();
    switch (instruction.op) {
      case Op::kFold:
        return fold(object(x[0]), x.subspan(1));
      case Op::kPointer:
      case Op::kMutablePointer:
        return unless(!torch.address(object(x[1]), instruction.op != Op::kPointer,
                                     reinterpret_cast<void**>(&w[x[0]])));
      case Op::kSize:
      case Op::kStride: {
        const auto get = instruction.op == Op::kSize ? torch.sizes : torch.strides;
        const Torch::Handle handle = torch.handle(object(x[1]));
        int64_t rank, *values;
        if (!handle || torch.rank(handle, &rank) || rank <= x[2] || get(handle, &values))
          return kFallBack;
        w[x[0]] = values[x[2]];
        return kNext;
      }
      case Op::kInt:
        w[x[0]] = PyLong_AsLongLong(object(x[1]));
        return converted();
      case Op::kFloat:
        w[x[0]] = std::bit_cast<int64_t>(PyFloat_AsDouble(object(x[1])));
        return converted();
      case Op::kAdd:
        return unless(__builtin_add_overflow(w[x[1]], w[x[2]], &w[x[0]]));
      case Op::kMul:
        return unless(__builtin_mul_overflow(w[x[1]], w[x[2]], &w[x[0]]));
      case Op::kDiv: {
        const int64_t a = w[x[1]], b = w[x[2]];
        if (b == 0 || a == INT64_MIN) return kFallBack;
        w[x[0]] = a / b - (a % b != 0 && (a < 0) != (b < 0));
        return kNext;
      }
      case Op::kMax:
        w[x[0]] = std::max(w[x[1]], w[x[2]]);
        return kNext;
      case Op::kArena:
        w[x[0]] = w[x[1]] < 0 ? 0 : reinterpret_cast<int64_t>(arena_.reserve(w[x[1]]));
        return unless(!w[x[0]]);
      case Op::kApart:
        return unless(overlap(x));
      case Op::kBox:
        return assign(x[0], PyLong_FromLongLong(w[x[1]]));
      case Op::kList:
        return assign(x[0], filled(PyList_New(x.size() - 1), x.subspan(1)));
      case Op::kTuple:
        return assign(x[0], filled(PyTuple_New(x.size() - 1), x.subspan(1)));
      case Op::kItem:
        return assign(x[0], PySequence_GetItem(object(x[1]), x[2]));
      case Op::kCall: {
        if (!instruction.is_aten)
          return assign(x[0], call(object(x[1]), object(x[2]), x.subspan(3)));
        const Activity before = spend_time_on(Activity::kATen);
        PyObject* value = call(object(x[1]), object(x[2]), x.subspan(3));
        spend_time_on(before);
        return assign(x[0], value);
      }
      case Op::kView:
        return assign(x[0], view(object(x[1]), object(x[2]), x.subspan(3)));
      case Op::kConform:
        return conform(x[0], object(x[1]), object(x[2]), x.subspan(3));
      case Op::kRecord:
        if (!records) records = Ref::steal(PyDict_New());
        return records && PyDict_SetItem(records.get(), object(x[0]), object(x[1])) == 0 ? kNext
                                                                                         : kRaised;
      case Op::kFree:
        for (int32_t operand : x) Py_CLEAR(temporaries_[operand >> 2]);
        return kNext;
      case Op::kReturn:
        result = Ref::steal(filled(PyTuple_New(x.size()), x));
        return result ? kNext : kRaised;
      case Op::kKernel:
        break;
    }
    return kNext;
  }

  Outcome launch(std::span<const Instruction> kernels, double* seconds) {
    int64_t work = 0;
    for (const Instruction& kernel : kernels) work += words_[kernel.operands[1]];
    uint32_t threads = 1;
    if (work >= team::kLeastSharedRun && threads_are_worthwhile()) torch.thread_count(&threads);
    team::GrainTrials* trials = nullptr;
    if (threads > 1 && work <= team::kLargestTimedRun) {
      trials = &code_.trials[{kernels.data(), std::bit_width(static_cast<uint64_t>(work))}];
    }
    const int64_t grain = trials ? trials->grain() : team::kGrains[0];
    PyThreadState* state = PyEval_SaveThread();
    const double start = trials ? now() : 0;
    const bool good = run_kernels(kernels, words_.data(), threads, grain, seconds);
    const double end = trials ? now() : 0;
    PyEval_RestoreThread(state);
    if (trials && !seconds) trials->record((end - start) / work);
    return unless(!good);
  }

  Outcome fold(PyObject* function, Operands watched) {
    code_.footprint.prefetch(0, code_.footprint.size());
    bool current = static_cast<bool>(code_.constants);
    for (size_t i = 0; current && i < watched.size(); ++i)
      current = code_.stamps[i].matches(object(watched[i]));
    constants_ = current ? code_.constants : Ref();
    if (!constants_) {
      code_.constants = Ref();  // first, or the weights would be held three times over
      std::vector<Stamp> stamps(watched.size());
      for (size_t i = 0; i < watched.size(); ++i) {
        if (!stamps[i].take(object(watched[i]))) return kRaised;
      }
      constants_ =
          Ref::steal(PyObject_Vectorcall(function, tables_[kInputs], code_.inputs, nullptr));
      if (!constants_) return kRaised;
      code_.stamps.swap(stamps);
      code_.constants = constants_;
      note_footprint(watched);
    }
    tables_[kConstants] = &PyTuple_GET_ITEM(constants_.get(), 0);
    return kNext;
  }

  void note_footprint(Operands watched) {
    Footprint& footprint = code_.footprint = {};
    for (int32_t operand : watched) footprint.add(object(operand));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(constants_.get()); ++i)
      footprint.add(PyTuple_GET_ITEM(constants_.get(), i));
  }

  bool overlap(Operands triples) const {
    struct Extent {
      int64_t begin, end;
      bool written;
    };
    std::vector<Extent> extents;
    extents.reserve(triples.size() / 3);
    for (size_t i = 0; i < triples.size(); i += 3) {
      const int64_t begin = words_[triples[i]], bytes = words_[triples[i + 1]];
      if (bytes > 0) extents.push_back({begin, begin + bytes, triples[i + 2] != 0});
    }
    std::ranges::sort(extents, {}, &Extent::begin);
    int64_t any_end = 0, written_end = 0;
    for (const Extent& extent : extents) {
      if (extent.begin < (extent.written ? any_end : written_end)) return true;
      any_end = std::max(any_end, extent.end);
      if (extent.written) written_end = std::max(written_end, extent.end);
    }
    return false;
  }

  PyObject* filled(PyObject* sequence, Operands items) const {
    for (size_t i = 0; sequence && i < items.size(); ++i) {
      PySequence_Fast_ITEMS(sequence)[i] = Py_NewRef(object(items[i]));
    }
    return sequence;
  }

  PyObject* call(PyObject* function, PyObject* keywords, Operands arguments) const {
    auto** stack =
        static_cast<PyObject**>(__builtin_alloca((arguments.size() + 1) * sizeof(PyObject*)));
    std::ranges::transform(arguments, stack, [&](int32_t operand) { return object(operand); });
    const Py_ssize_t named = PyTuple_GET_SIZE(keywords);
    return PyObject_Vectorcall(function, stack, arguments.size() - named,
                               named ? keywords : nullptr);
  }

  // Autograd forbids later writes to a view that was made with gradients off.
  PyObject* view(PyObject* function, PyObject* keywords, Operands arguments) const {
    if (!no_grad_.turned_off()) return call(function, keywords, arguments);
    const Ref tracked =
        Ref::steal(PyObject_GetAttr(object(arguments[0]), torch.requires_grad_name));
    if (!tracked) return nullptr;
    torch.enable_grad(tracked.get() == Py_False);
    PyObject* result = call(function, keywords, arguments);
    torch.enable_grad(false);
    return result;
  }

  bool has_layout(PyObject* tensor, Operands layout) const {
    const Torch::Handle handle = torch.handle(tensor);
    const int64_t expected_rank = layout.size() / 2;
    int64_t rank, *sizes, *strides;
    if (!handle || torch.rank(handle, &rank) || rank != expected_rank) return false;
    if (torch.sizes(handle, &sizes) || torch.strides(handle, &strides)) return false;
    for (int64_t d = 0; d < rank; ++d) {
      if (sizes[d] != words_[layout[d]] || (sizes[d] > 1 && strides[d] != words_[layout[rank + d]]))
        return false;
    }
    return true;
  }

  Outcome conform(int32_t operand, PyObject* repair, PyObject* dtype, Operands layout) {
    PyObject* tensor = object(operand);
    if (has_layout(tensor, layout)) {
      const Ref found = Ref::steal(PyObject_GetAttr(tensor, torch.dtype_name));
      if (!found) return kRaised;
      if (found.get() == dtype) return kNext;
    }
    if (repair == Py_None) return kFallBack;
    const Ref sizes = numbers(layout.first(layout.size() / 2)),
              strides = numbers(layout.last(layout.size() / 2));
    if (!sizes || !strides) return kRaised;
    return assign(
        operand, PyObject_CallFunctionObjArgs(repair, tensor, sizes.get(), strides.get(), nullptr));
  }

  Ref numbers(Operands words) const {
    Ref tuple = Ref::steal(PyTuple_New(words.size()));
    for (size_t i = 0; tuple && i < words.size(); ++i) {
      PyObject* number = PyLong_FromLongLong(words_[words[i]]);
      if (!number) return Ref();
      PyTuple_SET_ITEM(tuple.get(), i, number);
    }
    return tuple;
  }

  Code& code_;
  std::vector<int64_t> words_;
  std::vector<PyObject*> temporaries_;
  NoGrad no_grad_;
  PyObject* const* tables_[4] = {};
  Ref constants_;
  Arena arena_;
};

}  // namespace graphtap::executor
