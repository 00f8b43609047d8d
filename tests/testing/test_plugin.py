import subprocess
import sys

TESTS = """
import confser as cs

@cs.register("acme.Point")
class Point(cs.Config):
    x: int = 0

def test_lock(schema_lock):
    schema_lock("acme")

def test_point(golden):
    golden(Point(1))
"""


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_an_installed_plugin_records_only_on_request(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nconfser_golden_dir = golden\n")
    (tmp_path / "test_point.py").write_text(TESTS)
    assert "2 failed" in run_pytest(tmp_path)
    assert not (tmp_path / "golden").exists()
    assert "2 passed" in run_pytest(tmp_path, "--record-golden")
    assert "2 passed" in run_pytest(tmp_path)
    assert (tmp_path / "golden/acme.Point/1.json").exists()


def test_other_projects_do_not_pay_for_the_plugin():
    code = "import sys, confser.testing.plugin; assert not {'numpy', 'marshmallow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
