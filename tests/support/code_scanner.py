"""Finds every error, warning, note and diagnostic code in the source by static analysis.

The scan starts at each call of a class whose constructor has a `code` parameter, and traces that argument
back to string literals through variables, tuples, loops, generators and wrapper functions. No class or
function name is hard-coded. An argument that it can't trace is an error, so no code is missed silently.
"""

import ast
from collections import defaultdict
from dataclasses import dataclass

# A selector is the sequence of steps from a container to the code: tuple indices, or this for an iteration.
_ELEMENT = "element"


@dataclass(frozen=True)
class CodeUse:
    """One code literal and the class whose constructor receives it."""

    code: str
    class_name: str
    fields: frozenset  # the constructor's parameters
    status: int | None  # the `status` argument, if it is a literal
    module: str  # the module that contains the code's literal


def scan_codes(root, packages=("app", "engine", "client/fitwell_client")):
    """Return a `CodeUse` for each string passed as a constructor's `code`, such as an error code.

    `packages` are the directories to scan, relative to the directory `root`.
    """
    modules = {}
    for directory in (root / package for package in packages):
        for path in directory.rglob("*.py"):
            module_parts = path.relative_to(directory.parent).with_suffix("").parts
            modules[".".join(module_parts).removesuffix(".__init__")] = path.read_text()
    return set(_Scanner(modules).find_uses())


class _Scanner:
    """An index of the definitions, imports and calls in `sources`, which maps module names to source text."""

    def __init__(self, sources):
        """Index the definitions, imports and calls in `sources`, which maps module names to source code."""
        self._parents, self._modules = {}, {}  # by node
        self._definitions, self._imports = {}, {}  # by dotted name
        self._calls = []
        for module, source in sources.items():
            tree = ast.parse(source)
            for node in ast.walk(tree):
                self._modules[node] = module
                self._parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
                if isinstance(node, ast.Call):
                    self._calls.append(node)
                elif isinstance(node, ast.ImportFrom):
                    for alias in node.names:
                        self._imports[f"{module}.{alias.asname or alias.name}"] = (
                            f"{node.module}.{alias.name}"
                        )
            for node in tree.body:
                if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                    self._definitions[f"{module}.{node.name}"] = node
        self._calls_by_callee = defaultdict(list)
        for call in self._calls:
            name = getattr(call.func, "attr", getattr(call.func, "id", None))
            self._calls_by_callee[self._resolve_definition(call.func) or name].append(call)

    def find_uses(self):
        """Yield a `CodeUse` for each literal that can reach a constructor's `code` parameter."""
        for call in self._calls:
            class_node, arguments = self._match_constructor(call)
            if "code" not in arguments:
                continue
            fields = frozenset(self._get_constructor_parameters(class_node))
            status = arguments.get("status")
            status = status.value if isinstance(status, ast.Constant) else None
            for literal in self._trace_literals(arguments["code"], ()):
                yield CodeUse(literal.value, class_node.name, fields, status, self._modules[literal])

    def _match_constructor(self, call):
        """Return the AST node of the class that `call` instantiates, and the argument expressions by name.

        `super().__init__(...)` and `model_validate({...})` count as instantiations. For any other call,
        return `(None, {})`.
        """
        match call:
            case ast.Call(ast.Attribute(ast.Call(ast.Name("super")), "__init__")):
                subclass = next(node for node in self._get_ancestors(call) if isinstance(node, ast.ClassDef))
                callee = self._resolve_definition(subclass.bases[0]) if subclass.bases else None
            case ast.Call(ast.Attribute(owner, "model_validate"), [ast.Dict(keys, values)]):
                arguments = {
                    getattr(key, "value", None): value for key, value in zip(keys, values, strict=True)
                }
                return (callee, arguments) if (callee := self._resolve_definition(owner)) else (None, {})
            case _:
                callee = self._resolve_definition(call.func)
        if not isinstance(callee, ast.ClassDef):
            return None, {}
        return callee, _bind_arguments(call, self._get_constructor_parameters(callee))

    def _resolve_definition(self, node):
        """Return the module-level class or function definition that the expression `node` names, or None."""
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        root_name, separator, attribute_path = ast.unparse(node).partition(".")
        name = f"{self._modules[node]}.{root_name}"
        name = self._imports.get(name, name) + separator + attribute_path
        return self._definitions.get(self._imports.get(name, name))

    def _get_ancestors(self, node):
        """Yield the AST ancestors of `node`, innermost first."""
        while node := self._parents.get(node):
            yield node

    def _get_constructor_parameters(self, class_node):
        """Return the constructor's parameter names for the class `class_node`, including inherited ones."""
        for node in class_node.body:
            if isinstance(node, ast.FunctionDef) and node.name == "__init__":
                return _get_parameter_names(node)[1:]
        bases = filter(None, map(self._resolve_definition, class_node.bases))
        inherited_fields = [
            field for base_class in bases for field in self._get_constructor_parameters(base_class)
        ]
        return inherited_fields + [
            node.target.id for node in class_node.body if isinstance(node, ast.AnnAssign)
        ]

    def _trace_literals(self, node, selector):
        """Return the string literals that the expression `node` can evaluate to, or raise AssertionError.

        `selector` is the path from the expression's value to the string: tuple indices, or `_ELEMENT` for an
        iteration.
        """
        sources = self._find_value_sources(node, selector)
        if sources is not None:
            return [literal for source in sources for literal in self._trace_literals(*source)]
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and not selector:
            return [node]
        raise AssertionError(
            f"{self._modules[node]}, line {node.lineno}: can't trace the code `{ast.unparse(node)}` to a "
            "string literal. Write the code as a literal."
        )

    def _find_value_sources(self, node, selector):
        """Return the (expression, selector) pairs that directly supply the value of the expression `node`.

        A selector is the path from an expression's value to the traced string: tuple indices, or `_ELEMENT`
        for an iteration. Return None for a literal or an unsupported expression.
        """
        match node, selector:
            case ast.Attribute(attr="code") | ast.Starred(ast.Attribute(attr="args")), ():
                return []  # copied from an object whose own constructor call is scanned
            case ast.Subscript(slice=ast.Constant("code")), ():
                return []  # copied from a server's response
            case ast.Call(ast.Attribute(attr="get"), [ast.Constant("code"), default]), ():
                return [(default, ())]
            case ast.IfExp(_, body, orelse), _:
                return [(body, selector), (orelse, selector)]
            case ast.Tuple(elements) | ast.List(elements), (step, *inner_steps):
                return [
                    (element, tuple(inner_steps))
                    for element in (elements if step == _ELEMENT else [elements[step]])
                ]
            case ast.Name(), _:
                return self._find_bindings(node, selector)
            case ast.Call(ast.Attribute(mapping, "items")), (_, 0):
                return [(key, ()) for key in self._find_dictionary_keys(mapping)] or None
            case ast.Call(callee), _ if isinstance(
                function := self._resolve_definition(callee), ast.FunctionDef
            ):
                return [
                    (result_node.value, selector[1:] if isinstance(result_node, ast.Yield) else selector)
                    for result_node in ast.walk(function)
                    if isinstance(result_node, ast.Return | ast.Yield | ast.YieldFrom) and result_node.value
                ] or None
        return None

    def _find_bindings(self, name_node, selector):
        """Return an (expression, selector) pair for each value bound to the variable `name_node`, or None.

        Only the innermost scope that binds it is searched. A selector is the path from a value to the traced
        string: tuple indices, or `_ELEMENT` for an iteration.
        """
        for scope in self._get_ancestors(name_node):
            if not isinstance(scope, ast.FunctionDef | ast.AsyncFunctionDef | ast.Module):
                continue
            sources = []
            for node in scope.body if isinstance(scope, ast.Module) else ast.walk(scope):
                match node:
                    case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                        steps = ()
                    case ast.For(target, value) | ast.comprehension(target, value):
                        steps = (_ELEMENT,)
                    case ast.Call(ast.Attribute(target, "append"), [value]) if selector:
                        sources += [
                            (value, selector[1:]) for _ in _find_unpacking_paths(target, name_node.id)
                        ]
                        continue
                    case _:
                        continue
                sources += [
                    (value, steps + path + selector) for path in _find_unpacking_paths(target, name_node.id)
                ]
            if not isinstance(scope, ast.Module) and name_node.id in _get_parameter_names(scope):
                if scope.name == "__init__" and name_node.id == "code":
                    return sources  # the calls of this class are scanned too
                sources += [(argument, selector) for argument in self._find_arguments(scope, name_node.id)]
                return sources or None
            if sources:
                return sources
        return None

    def _find_arguments(self, function, parameter):
        """Yield the argument node that each call of `function` passes for `parameter`.

        The calls of a method are matched by name and arity.
        """
        parent, parameters = self._parents[function], _get_parameter_names(function)
        parameters = parameters[1:] if isinstance(parent, ast.ClassDef) else parameters
        positional_names = [argument.arg for argument in function.args.args]
        defaults = dict(zip(reversed(positional_names), reversed(function.args.defaults), strict=False))
        required_names = set(parameters) & set(positional_names) - defaults.keys()
        for call in self._calls_by_callee[function if isinstance(parent, ast.Module) else function.name]:
            arguments = defaults | _bind_arguments(call, parameters)
            if required_names <= arguments.keys() <= set(parameters):
                yield arguments[parameter]

    def _find_dictionary_keys(self, mapping):
        """Yield the AST node of each key assigned to the dict expression `mapping` in the same module."""
        *_, tree = self._get_ancestors(mapping)
        for node in ast.walk(tree):
            match node:
                case ast.Subscript(owner, key, ast.Store()) | ast.Call(
                    ast.Attribute(owner, "setdefault"), [key, *_]
                ) if ast.unparse(owner) == ast.unparse(mapping):
                    yield key


def _get_parameter_names(function):
    """Return the names of `function`'s positional and keyword-only parameters."""
    return [argument.arg for argument in (*function.args.args, *function.args.kwonlyargs)]


def _bind_arguments(call, parameters):
    """Map `parameters` to `call`'s argument nodes. A leading `*args` binds to all non-keyword parameters."""
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    if call.args and isinstance(call.args[0], ast.Starred):
        return dict.fromkeys(parameters, call.args[0]) | keywords
    return dict(zip(parameters, call.args, strict=False)) | keywords


def _find_unpacking_paths(target, name):
    """Yield the tuple indices that lead to the variable `name` in the assignment target `target`."""
    if isinstance(target, ast.Name) and target.id == name:
        yield ()
    for index, element in enumerate(getattr(target, "elts", ())):
        yield from ((index, *path) for path in _find_unpacking_paths(element, name))
