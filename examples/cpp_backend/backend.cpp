// Two backends whose compile step is C++. Each returns a std::function, which is the handle that
// graphtap calls.
#include <ATen/core/dispatch/Dispatcher.h>
#include <pybind11/functional.h>
#include <torch/csrc/jit/python/pybind_utils.h>
#include <torch/csrc/jit/runtime/interpreter.h>

using at::Tensor;
using c10::IValue;

// The whole graph: each ATen op becomes a step that calls the dispatcher.

using Registers = std::vector<IValue>;  // one for each node
using Operand = std::function<IValue(const Registers&)>;

Operand operand(py::handle argument, const c10::TypePtr& type, const py::dict& positions) {
  if (py::hasattr(argument, "users")) {  // a node
    return [position = positions[argument].cast<size_t>()](const Registers& values) {
      return values[position];
    };
  }
  if (type->isSubtypeOf(*c10::ListType::ofTensors())) {
    std::vector<Operand> items;
    for (py::handle item : argument)
      items.push_back(operand(item, c10::TensorType::get(), positions));
    return [items](const Registers& values) {
      c10::List<Tensor> tensors;
      for (const Operand& item : items) tensors.push_back(item(values).toTensor());
      return IValue(tensors);
    };
  }
  torch::jit::ToIValueAllowNumbersAsTensors as_in_add(true);
  return [constant = torch::jit::toIValue(argument, type)](const Registers&) { return constant; };
}

Operand step(py::handle node, const py::dict& positions) {
  py::tuple args = node.attr("args");
  py::dict kwargs = node.attr("kwargs");
  if (!py::hasattr(node.attr("target"),
                   "_schema")) {  // getitem, on the results of an op that has several
    return [whole = operand(args[0], c10::AnyType::get(), positions),
            index = args[1].cast<size_t>()](const Registers& values) {
      return whole(values).toTupleRef().elements()[index];
    };
  }
  auto schema = node.attr("target").attr("_schema").cast<c10::FunctionSchema>();
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(schema.name().c_str(),
                                                           schema.overload_name().c_str());
  std::vector<Operand> operands;
  for (const c10::Argument& parameter : schema.arguments()) {
    const char* name = parameter.name().c_str();
    if (operands.size() < args.size()) {
      operands.push_back(operand(args[operands.size()], parameter.real_type(), positions));
    } else if (kwargs.contains(name)) {
      operands.push_back(operand(kwargs[name], parameter.real_type(), positions));
    } else {
      operands.push_back(
          [value = parameter.default_value().value()](const Registers&) { return value; });
    }
  }
  return [op, operands](const Registers& values) {
    std::vector<IValue> stack;
    for (const Operand& each : operands) stack.push_back(each(values));
    op.callBoxed(stack);
    return stack.size() == 1 ? stack[0] : IValue(c10::ivalue::Tuple::create(stack));
  };
}

std::function<std::vector<Tensor>(py::args)> compile_graph(py::object module,
                                                           py::object /* example inputs */) {
  py::dict positions;
  std::vector<Operand> steps;
  Operand outputs;
  for (py::handle node :
       py::list(module.attr("graph").attr("nodes"))) {  // the placeholders come first
    auto kind = node.attr("op").cast<std::string>();
    if (kind == "call_function") {
      steps.push_back(step(node, positions));
    } else if (kind == "get_attr") {
      steps.push_back(operand(module.attr(node.attr("target")), c10::TensorType::get(), positions));
    } else if (kind == "output") {
      outputs = operand(node.attr("args")[py::int_(0)], c10::ListType::ofTensors(), positions);
    }
    size_t position = positions.size();
    positions[node] = position;
  }
  return [steps, outputs](py::args inputs) {
    Registers values;
    for (py::handle input : inputs) values.push_back(input.cast<Tensor>());
    for (const Operand& each : steps) values.push_back(each(values));
    return outputs(values).toTensorVector();
  };
}

// Layer by layer: a traced module's graph, whose inputs are one tensor and then the module's
// weights.

std::function<Tensor&(Tensor&)> compile_layer(std::shared_ptr<torch::jit::Graph> graph,
                                              std::vector<Tensor> weights) {
  return [code = torch::jit::Code(graph, "layer"), weights](Tensor& x) -> Tensor& {
    std::vector<IValue> stack = {x};
    stack.insert(stack.end(), weights.begin(), weights.end());
    torch::jit::InterpreterState(code).run(stack);
    return x = stack.back().toTensor();
  };
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("compile_graph", &compile_graph);
  m.def("compile_layer", &compile_layer);
}
