// Where each thread's time goes. graphtap/runtime/timesheet.py has the other side.
#pragma once

namespace graphtap {

// In the order of the Python enum.
enum class Activity {
  kNative,
  kATen,
  kAutograd,
  kPython,
  kGuards,
  kRecording,
  kCompiling,
  kCompilingInBackground,
  kCount
};

// This thread's time counts toward the activity from now on. Returns the one before.
Activity spend_time_on(Activity activity);

}  // namespace graphtap
