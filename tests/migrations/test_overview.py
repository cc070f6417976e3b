import pkgutil

from megatron_pp import migrations


def test_the_overview_lists_every_module():
    modules = [module.name for module in pkgutil.iter_modules(migrations.__path__)]
    assert len(modules) > 5 and [name for name in modules if f"(`{name}`)" not in migrations.__doc__] == []
