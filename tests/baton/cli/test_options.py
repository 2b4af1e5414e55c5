import pytest

from baton.cli.resolver import resolve_settings
from baton_common.errors import StartupError
from baton_common.settings import ServeSettings, WorkerSettings


@pytest.fixture
def settings(tmp_path):
    def build(file=None, env=None, **flags):
        config = None
        if file is not None:
            config = tmp_path / "baton.yaml"
            config.write_bytes(file.encode() if isinstance(file, str) else file)
        return resolve_settings(ServeSettings, flags, {"BATON_MODEL": "m"} | (env or {}), config)

    return build


def test_a_flag_overrides_a_variable_which_overrides_the_file(settings):
    found = settings(
        file="port: 1\npage-size: 1\nmax_running_requests: 1\ndisable-radix-cache: true",
        env={"BATON_PORT": "2", "BATON_PAGE_SIZE": "2"},
        port="3",
        page_size=None,
    )
    assert (found.port, found.page_size, found.max_running_requests) == (3, 2, 1)
    assert found.disable_radix_cache


def test_a_variable_can_switch_off_what_the_file_switches_on(settings):
    found = settings("disable-radix-cache: true", {"BATON_DISABLE_RADIX_CACHE": "0"})
    assert not found.disable_radix_cache


@pytest.mark.parametrize("text", ["0123", "1.10", "no", "2026-01-02", "1e3"])
def test_text_in_the_file_stays_text(settings, text):
    found = settings(f"api-key: {text}\nserved-model-name: {text}")
    assert found.api_key[0].get_secret_value() == found.served_model_name == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(settings, encoding):
    found = settings("port: 7\r\nserved-model-name: 모델\r\n".encode(encoding))
    assert (found.port, found.served_model_name) == (7, "모델")


@pytest.mark.parametrize("file", ["", "# nothing\n", "---\n", "port:\n", "port: null\n"])
def test_an_empty_file_or_value_sets_nothing(settings, file):
    assert settings(file, {"BATON_PORT": ""}).port == 30000


def test_the_variable_that_kubernetes_injects_does_not_set_the_port(settings):
    assert settings(env={"BATON_PORT": "tcp://192.0.2.1:30000"}).port == 30000


def test_sglang_settings_that_change_nothing_are_accepted(settings):
    assert settings("enable-metrics: true\ntp: 1", {"BATON_DP_SIZE": "1"}) == settings()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"file": "port: 1\npage-sise: 8"},
            r"line 2: page-sise is not .* Did you mean page-size\?",
        ),
        ({"file": "page-size: 8\npage_size: 9"}, "line 2: page_size contradicts .*line 1"),
        ({"file": "port: [1, 2]"}, "line 1: port takes a single value"),
        ({"file": "port: many"}, "line 1: port 'many': input should be a valid integer"),
        ({"file": "- port"}, "must hold lines"),
        ({"file": "port: 'open"}, "not valid YAML"),
        ({"file": "local_workers: 2"}, "local_workers is not a setting"),
        ({"env": {"BATON_PORT": "70000"}}, "BATON_PORT '70000': .* 65535"),
        ({"env": {"BATON_MODEL": ""}}, r"--model-path \(or BATON_MODEL_PATH\) is required"),
        ({"env": {"BATON_MODEL_PATH": "n"}}, "BATON_MODEL contradicts BATON_MODEL_PATH"),
        ({"env": {"BATON_ENABLE_METRICS": "false"}}, "BATON_ENABLE_METRICS: Every process serves"),
        ({"model_path": ""}, "--model-path '': "),
        ({"dtype": "bfloat"}, r"--dtype 'bfloat': .* Did you mean bfloat16\?"),
        ({"transfer_timeout": "nan"}, "--transfer-timeout 'nan'"),
        ({"nnodes": "2"}, "2 nodes cannot share equally"),
        ({"port": "9", "grpc_port": "9"}, "--port and --grpc-port are both 9"),
        ({"decode": "0"}, "--prefill 1 with --decode 0 cannot serve"),
        ({"prefill": "0", "decode": "0"}, "--prefill 0 with --decode 0 cannot serve"),
        ({"device": "cuda", "kernel_backend": "cpu"}, "cannot run on --device cuda"),
        ({"max_total_tokens": "8"}, "less than one page"),
        (
            {"disable_radix_cache": True, "disaggregation_decode_enable_radix_cache": True},
            "contradicts --disable-radix-cache",
        ),
    ],
)
def test_a_bad_setting_is_refused_with_its_source(settings, given, message):
    with pytest.raises(StartupError, match=message):
        settings(**given)


def test_a_refused_secret_is_not_repeated(settings):
    with pytest.raises(StartupError, match="--api-key: must be printable") as refusal:
        settings(api_key="hunter2 ")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({}, [1, 1, 0]),
        ({"prefill": "2"}, [2, 1, 0]),
        ({"unified": "2"}, [0, 0, 2]),
        ({"unified": "1", "prefill": "0"}, [0, 0, 1]),
        ({"unified": "1", "decode": "2"}, [1, 2, 1]),
    ],
)
def test_unified_alone_starts_only_unified_workers(settings, flags, counts):
    assert list(settings(**flags).worker_counts.values()) == counts


def test_disaggregate_auto_reaches_the_router_and_does_not_stop_a_worker():
    shared = {"BATON_MODEL_PATH": "m", "BATON_DISAGGREGATE": "auto"}
    assert resolve_settings(ServeSettings, {}, shared, None).disaggregate == "auto"
    assert resolve_settings(WorkerSettings, {"role": "decode"}, shared, None).role == "decode"


@pytest.mark.parametrize(
    "given",
    [
        {"radix_eviction_policy_config": '{"protected_threshold": 3, "half_life": null}'},
        {"env": {"BATON_RADIX_EVICTION_POLICY_CONFIG": '{"protected_threshold": 3}'}},
        {"file": "radix-eviction-policy-config:\n  protected-threshold: 3\n  half_life:"},
        {"file": 'radix-eviction-policy-config: {"protected_threshold": 3}'},
        {"file": "radix-eviction-policy-config: '{\"protected_threshold\": 3}'"},
    ],
)
def test_the_eviction_config_is_json_or_a_mapping(settings, given):
    found = settings(radix_eviction_policy="slru", **given)
    assert found.radix_eviction_policy_config == {"protected_threshold": 3}


@pytest.mark.parametrize(("written", "ratio"), [("2.5", 2.5), ("1e1", 10), ("010", 10)])
def test_a_number_in_a_mapping_is_decimal_and_may_have_a_fraction(settings, written, ratio):
    found = settings(
        file=f"enable-hisparse: true\nhisparse-config:\n  host-to-device-ratio: {written}"
    )
    assert found.hisparse_config == {"host_to_device_ratio": ratio}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"halflife": 9}', r"unknown key halflife. Did you mean half_life\?$"),
        ('{"x": 9}', "unknown key x. Use half_life or protected_threshold.$"),
        ('{"half_life": 0}', "half_life must be a whole number"),
        ('{"half_life": true}', "half_life must be a whole number"),
        ('{"half_life": 1.5}', "half_life must be a whole number"),
        ('{"half_life": 1, "half_life": 2}', "half_life is given twice"),
        ('{"protected_threshold": 3}', "needs --radix-eviction-policy slru, not lfu"),
        ("[9]", "JSON object|takes a mapping"),
        ("half_life=9", "not valid JSON"),
    ],
)
def test_a_bad_eviction_config_is_refused_as_a_flag_and_in_the_file(settings, config, message):
    with pytest.raises(StartupError, match=message):
        settings(radix_eviction_policy="lfu", radix_eviction_policy_config=config)
    with pytest.raises(StartupError, match=message):
        settings(f"radix-eviction-policy: lfu\nradix-eviction-policy-config: {config}")


def test_eviction_by_priority_needs_priority_scheduling(settings):
    with pytest.raises(StartupError, match="needs --enable-priority-scheduling"):
        settings(radix_eviction_policy="priority")
    assert settings(radix_eviction_policy="priority", enable_priority_scheduling=True)


@pytest.mark.parametrize("name", ["api_key", "admin_api_key", "cluster_token"])
@pytest.mark.parametrize("written", ["", "#secret", "null", "''", "' '", "[]", "[a, '']", "[a, ~]"])
def test_a_blank_secret_in_the_file_is_refused(settings, name, written):
    with pytest.raises(StartupError, match=f"line 1: {name}"):
        settings(f"{name}: {written}\n")


@pytest.mark.parametrize("name", ["api_key", "admin_api_key", "cluster_token"])
@pytest.mark.parametrize("text", ["", " ", "\n"])
def test_a_blank_secret_in_a_variable_or_a_flag_is_refused(settings, name, text):
    with pytest.raises(StartupError, match=f"^BATON_{name.upper()}: must"):
        settings(env={f"BATON_{name.upper()}": text})
    with pytest.raises(StartupError, match=f"^--{name.replace('_', '-')}: must"):
        settings(**{name: text})


@pytest.mark.parametrize(
    "given",
    [
        {"api_key": ("a,1", "b")},
        {"env": {"BATON_API_KEY": "a,1\nb"}},
        {"env": {"BATON_API_KEY": "a,1\r\n\r\nb\r\n"}},
        {"file": "api-key: ['a,1', b]"},
        {"file": "api-key:\n  - a,1\n  - b\n"},
        {"file": "api-key: |\n  a,1\n  b\n"},
    ],
)
def test_several_keys_keep_their_order(settings, given):
    assert [key.get_secret_value() for key in settings(**given).api_key] == ["a,1", "b"]


@pytest.mark.parametrize(
    "given",
    [
        {"allowed_origins": ("https://A.example:443/", "http://localhost:3000")},
        {"allowed_origins": ('["https://a.example", "http://localhost:3000"]',)},
        {"file": "allowed-origins: [https://a.example, 'http://localhost:3000/']"},
    ],
)
def test_origins_are_kept_as_browsers_write_them(settings, given):
    assert settings(**given).allowed_origins == ("https://a.example", "http://localhost:3000")


@pytest.mark.parametrize("origin", ["a.example", "https://a.example/app", "https://*.example"])
def test_an_origin_that_no_browser_would_send_is_refused(settings, origin):
    with pytest.raises(StartupError, match="a scheme and a host"):
        settings(allowed_origins=(origin,))
