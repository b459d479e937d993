"""Every public name has a docstring, and docs/api.md shows them."""

import inspect

from build_support import api_reference


def public_objects():
    for path, module in api_reference.public_modules().items():
        yield path, module
        for name, value in api_reference.public_names(module).items():
            if not isinstance(value, str):
                yield f"{path}.{name}", value


def test_every_public_name_has_a_docstring():
    objects = dict(public_objects())
    for path, cls in [(path, value) for path, value in objects.items() if inspect.isclass(value)]:
        objects |= {f"{path}.{name}": member for name, member in api_reference.public_members(cls).items()}
    assert {"torch_xla.sync", "torch_xla.core.xla_model.all_reduce", "torch_xla.runtime.use_spmd"} <= objects.keys()
    assert "torch_xla.distributed.spmd.Mesh.shape" in objects

    def is_documented(value):
        # A dataclass or named tuple without a docstring gets its signature as one.
        return bool(value.__doc__) and not value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")

    assert [path for path, value in objects.items() if not is_documented(value)] == []


def test_the_page_is_up_to_date():
    assert api_reference.PAGE.read_text() == api_reference.render(), "run: python build_support/api_reference.py"
