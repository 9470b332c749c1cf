// An operator as a Python function: its parameters by position and by name.
#pragma once

#include "base/operator.h"
#include "bindings/arguments.h"

namespace flashinfer_lite {

inline constexpr int kMostParameters = 64, kMostResults = 4;

// A set of parameters, with a bit for each position.
using ParameterSet = uint64_t;

constexpr ParameterSet only(int position) { return ParameterSet{1} << position; }

// The arguments of one call that are not None. The other entries are never read.
struct GivenArguments {
  ParameterSet positions = 0;
  PyObject* objects[kMostParameters];

  bool has(int position) const { return positions & only(position); }

  void add(int position, PyObject* object) {
    objects[position] = object;
    positions |= only(position);
  }
};

class Function {
 public:
  explicit Function(const Operator& op) : op(op) {
    add_parameters(op.parameters, 0);
    for (int position = 0; position < count(); ++position) {
      const Parameter& parameter = parameters[position];
      const Kind kind = parameter.kind;
      names.push_back(PyUnicode_InternFromString(parameter.name));
      if (!parameter.is_optional) required |= only(position);
      if (kind == Kind::kInput) last_input = &parameter;
      if (kind != Kind::kOutput && kind != Kind::kInOut && kind != Kind::kInPlaceOutput) continue;
      written |= only(position);
      if (parameter.is_optional && kind != Kind::kInOut) {
        std::string_view name = parameter.name;
        if (name.ends_with("_out")) name.remove_suffix(4);
        results.push_back({position, flag_named(std::string("return_").append(name))});
      }
    }
    enable_pdl = flag_named("enable_pdl");
    if (count() > kMostParameters || results.size() > kMostResults) {
      fail(op.name, " has ", count(), " parameters and ", results.size(), " results; expected ",
           kMostParameters, " and ", kMostResults, " at most");
    }
  }

  int count() const { return int(parameters.size()); }

  int position_of(PyObject* name) const {
    // The keywords in Python source are interned, as these names are.
    for (int position = count() - 1; position >= 0; --position) {
      if (names[position] == name) return position;
    }
    for (int position = 0; position < count(); ++position) {
      if (PyUnicode_Compare(names[position], name) == 0) return position;
    }
    fail<TypeError>(op.name, " has no parameter ", Argument(name, "a keyword").text());
  }

  // `objects` and `keywords` are those of a vectorcall.
  void match(PyObject* const* objects, Py_ssize_t positional, PyObject* keywords,
             GivenArguments& given) const {
    if (positional > count()) {
      fail<TypeError>(op.name, " takes ", count(), " arguments, not ", positional);
    }
    for (int position = 0; position < positional; ++position) {
      if (objects[position] != Py_None) given.add(position, objects[position]);
    }
    for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
      PyObject* object = objects[positional + index];
      if (object != Py_None) given.add(position_of(PyTuple_GET_ITEM(keywords, index)), object);
    }
  }

  struct ResultParameter {
    int position;
    const Parameter* is_returned;  // Null if it always is.
  };

  const Operator& op;
  std::vector<Parameter> parameters;  // With those of nested signatures spliced in.
  std::vector<PyObject*> names;
  ParameterSet required = 0, written = 0;
  std::vector<ResultParameter> results;
  const Parameter *enable_pdl, *last_input = nullptr;

 private:
  void add_parameters(Parameters signature, size_t offset) {
    for (Parameter parameter : signature) {
      parameter.offset += offset;
      if (parameter.kind == Kind::kSignature) {
        add_parameters(parameter.members(), parameter.offset);
      } else {
        parameters.push_back(parameter);
      }
    }
  }

  const Parameter* flag_named(std::string_view name) const {
    for (const Parameter& parameter : parameters) {
      if (parameter.kind == Kind::kBool && parameter.name == name) return &parameter;
    }
    return nullptr;
  }
};

}  // namespace flashinfer_lite
