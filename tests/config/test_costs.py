from decimal import Decimal

import pytest

from backstay.config.load import load_config
from backstay.config.schema import Config
from backstay.records.problem import Problem


def load(tmp_path, replica="", costs=""):
    path = tmp_path / "backstay.yaml"
    path.write_text(f"replicas: [{{url: 'http://127.0.0.1:1', {replica}}}]\ncosts: {{{costs}}}\n")
    return load_config(path)


@pytest.mark.parametrize(
    ("written", "gpus"),
    [("8", 8), ("0", 0), ("[0, 1]", ["0", "1"]), ("[3]", ["3"]), ("GPU-0c1e", ["GPU-0c1e"])],
)
def test_gpus_are_a_list_or_a_count(tmp_path, written, gpus):
    config = load(tmp_path, f"gpus: {written}")
    assert config.replicas[0].gpus == gpus
    assert Config.model_validate_json(config.model_dump_json()) == config


def test_a_price_keeps_every_digit_on_its_way_to_a_child_process(tmp_path):
    prices = "prices: [{model: m, since: 2026-01-31, input: 0.000000001, output: 123456789.1}]"
    config = Config.model_validate_json(load(tmp_path, costs=prices).model_dump_json())
    (price,) = config.costs.prices
    assert (price.input, price.output) == (Decimal("1e-9"), Decimal("123456789.1"))
    assert str(price.since) == "2026-01-31"


@pytest.mark.parametrize(
    ("replica", "costs", "mend"),
    [
        *((f"gpus: {bad}", "", "write a count") for bad in ("-1", "1.5", "'0,1'", "9" * 30)),
        ("gpus: [a, a]", "", "each GPU once"),
        (f"gpus: [{'x' * 300}]", "", "printable"),
        ("gpus: {a: b}", "", "a list is wanted"),
        *(("", f"gpu_hour: {bad}", "such as 2.50") for bad in ("$2", "-1", "'2,5'", "nan", "1e99")),
        ("", "time_zone: Mars/X", "write a time zone"),
        ("", "prices: [{model: m, since: 31/01/2026, input: 1, output: 1}]", "write a date"),
        ("", "prices: [{model: m, input: 1}]", "required"),
        ("", "prices: [&p {model: m, input: 1, output: 1}, *p]", "prices 1 and 2"),
    ],
)
def test_a_bad_value_is_one_error_with_its_mend(tmp_path, replica, costs, mend):
    with pytest.raises(Problem, match=mend) as caught:
        load(tmp_path, replica, costs)
    assert "\n" not in str(caught.value)
