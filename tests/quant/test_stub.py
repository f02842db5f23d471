from tests.support import python


def test_the_stub_describes_the_compiled_module(tmp_path):
    config = tmp_path / "mypy.ini"
    config.write_text(
        "[mypy]\nfollow_imports = skip\nfollow_imports_for_stubs = True\n"
    )  # or it reads all apr
    code = "import sys, mypy.stubtest; sys.exit(mypy.stubtest.main())"
    result = python(code, "apr._kernels", "--mypy-config-file", config, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
