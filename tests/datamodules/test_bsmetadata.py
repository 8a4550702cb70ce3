"""The settings of bsmetadata's joint run, and the recipe that is named after it."""

import math
from pathlib import Path

import yaml

from metalm import MetadataConfig, render

TABLE_TAGS = ["table", "tr", "th", "td", "colgroup", "thead", "tfoot", "tbody"]
# The values of its hydra_configs/v2.yaml, with the weights rounded.
JOINT_RUN = {
    "metadata_list": "html timestamp website_description title url datasource length entity_paragraph".split(),  # noqa: SIM905
    "metadata_column_list": "html timestamp website_desc title generation_datasource entity_paragraph".split(),  # noqa: SIM905
    "metadata_probability": 0.5,
    "max_seq_len": 1024,
    "random_sample_metadata": True,
    "random_sample_metadata_calculate_size": 16384,
    "random_sample_metadata_weights": {
        "html": 1.0,
        "timestamp": 11.335,
        "website_desc": 10.533,
        "title": 1.066,
        "generation_datasource": 1.0,
        "entity_paragraph": 1.029,
    },
    "html_overall_sample_rate": 0.25,
    "without_metadata_same_context": False,
    "treat_local_metadata_as_regular_text": True,
    "add_local_metadata_special_tokens_in_prefix": True,
    "local_metadata_special_tokens": {"entity_paragraph": "entity"},
    "local_metadata_special_token_start": {"entity_paragraph": "<ENTITY_CHAIN>", "html": "<HTML>"},
    "local_metadata_special_token_end": {"entity_paragraph": " </ENTITY_CHAIN> ", "html": "</HTML>"},
    "local_metadata_special_token_state": True,
    "html_parser_config": {
        "all_tags_rules": {
            "attributes_to_keep": ["class", "id"],
            "txt_min_chr_len": -math.inf,
            "txt_max_chr_len": 0,
            "tags_exceptions_to_txt_max_min_chr_len": TABLE_TAGS,
        },
        "tags_to_remove_alone_tag_name": ["body"],
        "tags_to_remove_alone_txt_min_chr_len": [0.0],
        "tags_to_remove_alone_txt_max_chr_len": [math.inf],
    },
}


def local(key, value, start, end):
    return {"key": key, "type": "local", "value": value, "char_start_idx": start, "char_end_idx": end}


def test_the_joint_runs_settings_are_read():
    config = MetadataConfig.from_bsmetadata(JOINT_RUN)
    spans = [local("html", "body", 0, 9), local("html", "b", 5, 9), local("html", "br", 4, 4)]
    rendered = render({"text": "left Oban", "metadata": [*spans, local("entity_paragraph", "Oban", 0, 9)]}, config)
    assert rendered.prefix == "html | entity |||"
    assert rendered.text == "<ENTITY_CHAIN> |Oban| </ENTITY_CHAIN> left <HTML><b></HTML>Oban<HTML></b></HTML>"
    assert config.dropout["html"] == 0.75
    assert config.dropout["website_description"] == round(1 / 11.533, 2)
    assert "entity" not in config.special_tokens


def test_the_recipe_has_those_settings():
    recipe = yaml.safe_load((Path(__file__).parents[2] / "configs/bigscience.yaml").read_text())
    assert MetadataConfig(**recipe["data"]["init_args"]["metadata"]) == MetadataConfig.from_bsmetadata(JOINT_RUN)


def test_the_same_context_without_metadata_is_the_absent_condition():
    assert MetadataConfig.from_bsmetadata({"without_metadata_same_context": True}).condition == "absent"
