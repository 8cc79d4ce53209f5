"""A frame hook whose callback is plain Python."""

import graphtap


def add(a, b):
    return a + b


def callback(frame):
    print("calling", frame.f_code.co_name, "with", frame.f_locals)
    if frame.f_code is add.__code__ and frame.f_locals["a"] == 3:
        return lambda a, b: a * b
    return None


with graphtap.frames.intercept(callback):
    results = add(1, 2), add(3, 4)

print(results)
assert results == (3, 12)
