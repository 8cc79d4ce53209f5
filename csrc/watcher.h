// Follows one thread's frames, and tells a listener of those that interest it. See frames/watch.py.
#pragma once

#include <algorithm>
#include <array>
#include <unordered_map>
#include <vector>

#include "frames.h"
#include "recursion.h"
#include "watcher_handlers.h"

namespace graphtap {

constexpr int kSuspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;

enum Interest {
  kFrames = 1,
  kInstructions = 2,
  kMutes = 4,
  kUsers = 8,
  kSealed = 16,
  kAlways = 32,
  kRelays = 64
};

// Why the events do not tell all that happened.
enum Gap { kNoGap, kPrompt, kJump, kDeepRecursion };

class Watcher {
 public:
  Ref listener, find_depths;
  // The user's functions that ran while muted, one for each code object.
  std::vector<Ref> intruders;
  Handlers handlers;
  Watcher* outer = nullptr;
  bool muted = false, suspicious = false, deaf = false, collecting = false;
  Gap gap = kNoGap;
  const int started_at = hook_mark();

  // A watcher may be stopped from inside a frame that it is evaluating, so it lives until the last
  // of these goes.
  class Use {
   public:
    explicit Use(Watcher* owner) : owner_(owner) { ++owner->uses_; }
    Use(const Use&) = delete;
    ~Use() {
      if (--owner_->uses_ == 0 && owner_->stopped_) delete owner_;
    }
    Watcher* operator->() const { return owner_; }

   private:
    Watcher* owner_;
  };

  void stop() {
    if (has_hook()) release_hook();
    stopped_ = true;
  }

  PyObject* evaluate(PyThreadState* thread, Frame* frame, int throwing) {
    // That is, a callback of a debugger or of a profiler.
    bool is_debugger = cpython::tracing_depth() > tracing_depth_ + paused_;
    if (is_debugger && !muted) return evaluate_debugger(thread, frame, throwing);
    if (collecting || is_debugger || (muted && !suspicious))
      return evaluate_plainly(thread, frame, throwing);
    const WatchedCode* code = classify(cpython::code_of(frame));
    if (!code) return abandon(thread, frame);
    if (muted && code->interest & kUsers) note_intruder(cpython::function_of(frame));
    if (code->interest & kMutes || (code->interest & kSealed && !muted)) {
      Muted scope(*this);
      return evaluate_plainly(thread, frame, throwing);
    }
    if (muted || !(code->interest & (kFrames | kInstructions)))
      return evaluate_plainly(thread, frame, throwing);

    Headroom headroom(code->interest & kRelays ? 2 + cpython::kCallCost : 0);
    Ref leave = Ref::borrow(Py_None);
    if (code->interest & kFrames) {
      SavedError thrown;
      Ref arguments =
          cpython::is_resuming(frame) ? Ref::borrow(Py_None) : cpython::arguments_of(frame);
      leave = arguments ? tell("enter", cpython::function_of(frame), arguments.get()) : Ref();
    }
    if (!leave) return abandon(thread, frame);
    Ref result = Ref::steal(code->interest & kInstructions && hears(code)
                                ? trace(thread, frame, throwing, code)
                                : evaluate_plainly(thread, frame, throwing));
    if (leave.get() != Py_None) {
      SavedError raised;
      PyObject* outcome = result ? result.get() : missing();
      if (!call(leave.get(), &outcome, 1)) result = {};
    }
    return result.release();
  }

  const WatchedCode* classify(PyCodeObject* code) {
    if (auto found = codes_.find(code); found != codes_.end()) return &found->second;
    SavedError thrown;
    Ref interest = tell("classify", reinterpret_cast<PyObject*>(code));
    if (!interest) return nullptr;
    long bits = interest.get() == Py_None ? 0 : PyLong_AsLong(interest.get());
    WatchedCode entry{
        Ref::borrow(reinterpret_cast<PyObject*>(code)), {}, {}, bits & ~kInstructions};
    if (bits & kInstructions) {
      if (subscribe(entry)) {
        entry.interest = bits;
      } else if (!recover()) {
        return nullptr;
      }
    }
    return &(codes_[code] = entry);
  }

  Activation* traced() { return stack_.empty() ? nullptr : &stack_.back(); }

  int step() {
    stack_.back().heard = true;
    if (!hears(stack_.back().code)) return 0;
    Frame* frame = stack_.back().frame;
    int height = stack_.back().height = cpython::height_of(frame, stack_.back().code->depths.get());
    if (Ref pending = std::move(stack_.back().pending)) {
      PyObject* top = height ? stack_.back().operand(height - 1) : missing();
      Ref replacement = call(pending.get(), &top, 1);
      if (!replacement) return -1;
      if (replacement.get() != Py_None) cpython::set_slot(frame, height - 1, replacement);
      if (!hears(stack_.back().code)) return 0;
    }
    Ref answer = handlers.dispatch(stack_.back(), [this](auto... parts) { return call(parts...); });
    if (answer && answer.get() != Py_None && answer.get() != Py_True)
      stack_.back().pending = answer;
    return answer ? 0 : -1;
  }

  int raised(PyObject* error) {
    stack_.back().pending = {};
    stack_.back().keywords = nullptr;
    return deaf || tell("raised", error) ? 0 : -1;
  }

  // Muting also pauses tracing, under which CPython runs several times slower, and lets go of the
  // frame hook, which keeps calls from being inlined. A suspicious watcher still needs to see who
  // is called.
  void set_muted(bool now, bool is_suspicious) {
    bool had_hook = has_hook();
    muted = now, suspicious = is_suspicious;
    if (has_hook() != had_hook) (had_hook ? release_hook : retain_hook)();
    bool pause = now && !stack_.empty();
    if (pause == paused_) return;
    paused_ = pause;
    (pause ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(PyThreadState_Get());
  }

 private:
  bool has_hook() const { return !stopped_ && (!muted || suspicious); }

  class Muted {
   public:
    explicit Muted(Watcher& owner)
        : owner_(owner), was_(owner.muted), suspicious_(owner.suspicious) {
      owner.set_muted(true, false);
    }
    ~Muted() { owner_.set_muted(was_, suspicious_); }

   private:
    Watcher& owner_;
    bool was_, suspicious_;
    Headroom headroom_;
  };

  void note_intruder(PyObject* function) {
    auto is_alike = [&](const Ref& other) {
      return PyFunction_GET_CODE(other.get()) == PyFunction_GET_CODE(function);
    };
    if (std::none_of(intruders.begin(), intruders.end(), is_alike))
      intruders.push_back(Ref::borrow(function));
  }

  // A debugger can run source text, or move the frame that it has stopped to another line.
  PyObject* evaluate_debugger(PyThreadState* thread, Frame* frame, int throwing) {
    if (!(cpython::code_of(frame)->co_flags & CO_OPTIMIZED)) gap = kPrompt;
    Frame* stopped = stack_.empty() ? nullptr : stack_.back().frame;
    const int offset = stopped ? cpython::offset_of(stopped) : 0;
    PyObject* result = evaluate_plainly(thread, frame, throwing);
    if (stopped && cpython::offset_of(stopped) != offset) gap = kJump;
    return result;
  }

  bool hears(const WatchedCode* code) const { return !deaf || code->interest & kAlways; }

  bool subscribe(WatchedCode& entry) {
    auto* code = reinterpret_cast<PyCodeObject*>(entry.code.get());
    Muted scope(*this);
    entry.bytecode = Ref::steal(PyCode_GetCode(code));
    if (!entry.bytecode) return false;
    if (cpython::kNeedsDepths)
      entry.depths = Ref::steal(PyObject_CallOneArg(find_depths.get(), entry.code.get()));
    return (entry.depths || !cpython::kNeedsDepths) && events_.add(code);
  }

  // A failure of ours goes to the listener and never into the program. Only an interrupt gives
  // null.
  Ref recover() {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return {};
    Muted scope(*this);
    Ref error = take_error();
    deaf = true;
    return Ref::steal(PyObject_CallMethod(listener.get(), "fail", "(O)", error.get()));
  }

  Ref call(PyObject* function, PyObject* const* arguments, size_t count) {
    Muted scope(*this);
    Ref result = Ref::steal(PyObject_Vectorcall(function, arguments, count, nullptr));
    return result ? result : recover();
  }

  template <typename... Objects>
  Ref tell(const char* name, Objects... objects) {
    Ref& method = methods_[name];
    if (!method) method = Ref::steal(PyObject_GetAttrString(listener.get(), name));
    std::array<PyObject*, sizeof...(objects)> arguments{objects...};
    return method ? call(method.get(), arguments.data(), arguments.size()) : Ref();
  }

  PyObject* trace(PyThreadState* thread, Frame* frame, int throwing, const WatchedCode* code) {
    if (stack_.empty()) events_.begin();
    stack_.push_back({frame, code, {}});
    bool only_makes_generator =
        !cpython::is_resuming(frame) && cpython::code_of(frame)->co_flags & kSuspends;
    Ref result = Ref::steal(evaluate_plainly(thread, frame, throwing));
    SavedError raised;
    bool heard = stack_.back().heard || only_makes_generator;
    stack_.pop_back();
    if (stack_.empty()) events_.end();
    if (result && !heard && !deaf && !(code->interest & kAlways)) {
      PyErr_SetString(PyExc_RuntimeError,
                      "a debugger or another tool kept the instruction events from coming");
      if (!recover()) return nullptr;
    }
    return result.release();
  }

  std::unordered_map<PyCodeObject*, WatchedCode> codes_;
  std::unordered_map<const char*, Ref> methods_;
  std::vector<Activation> stack_;
  cpython::Events events_;
  bool paused_ = false, stopped_ = false;
  int uses_ = 0;
  int tracing_depth_ = cpython::tracing_depth();
};

}  // namespace graphtap
