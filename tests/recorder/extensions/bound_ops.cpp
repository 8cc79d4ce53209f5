// Built once with pybind11 and once with nanobind. It includes no torch header, so that it compiles quickly.
#include <cstdint>
#include <stdexcept>

#ifdef NANOBIND
#include <nanobind/nanobind.h>

#include <nb_combined.cpp>
namespace py = nanobind;
#define MODULE(m) NB_MODULE(nanobind_ops, m)
#else
#include <pybind11/pybind11.h>
namespace py = pybind11;
#define MODULE(m) PYBIND11_MODULE(pybind11_ops, m)
#endif

struct Scaler {
  explicit Scaler(py::object factor) : factor(factor) {}
  py::object scale(py::object x) { return x.attr("mul")(factor); }
  py::object factor;
};

MODULE(m) {
  m.def("scale", [](py::object x, double by) { return x.attr("mul")(by); }, py::arg("x"), py::arg("by") = 2.0);
  m.def("make_scale", [](double by) { return py::cpp_function([by](py::object x) { return x.attr("mul")(by); }); });
  m.def("raw_increment", [](py::object x) {
    auto* data = reinterpret_cast<float*>(py::cast<uintptr_t>(x.attr("data_ptr")()));
    for (int i = py::cast<int>(x.attr("numel")()); i--;) data[i] += 1;
  });
  m.def("fail", [](py::object) { throw std::invalid_argument("no good"); });
  py::class_<Scaler>(m, "Scaler").def(py::init<py::object>()).def("scale", &Scaler::scale);
}
