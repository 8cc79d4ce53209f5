def call(function, x):
    return function(x)


def call_method(thing, x):
    return thing.method(x)
