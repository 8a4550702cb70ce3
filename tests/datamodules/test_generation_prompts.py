"""G17 for conversations: each turn follows its generation prompt, and all that the model must write is a target."""

import itertools
import json

import datasets
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from metalm import ChatDataModule, MetadataDataModule, MetalmError
from tests import chat_templates, tiny, tiny_chat
from tests.chat_templates import FAMILIES, TOOLS, with_arguments_as_text
from tests.tiny_chat import examples_of

USER = {"role": "user", "content": "the ferry"}
ANSWER = {"role": "assistant", "content": "left Oban"}
FUNCTION = {"name": "tide", "arguments": {"port": "Oban"}}
CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": '{"high": 6}'}
QWEN = chat_templates.tokenizer("qwen 2.5")


def chat(source, tokenizer=QWEN, **settings):
    return ChatDataModule(source, tokenizer=tokenizer, **{"seq_len": 1024, "validation_fraction": 0} | settings)


def turns_of(data):
    """For each run of targets: the tokens before it, and its text."""
    turns = []
    for ids, is_target in examples_of(data.train_dataloader()):
        for trained, run in itertools.groupby(range(len(ids)), is_target.__getitem__):
            places = list(run)
            if trained:
                turns.append((ids[: places[0]], data.vocabulary.decode(ids[places[0] : places[-1] + 1])))
    return turns


def written(source, tokenizer=QWEN):
    return [text for _, text in turns_of(chat(source, tokenizer))]


def texts(source, tokenizer=QWEN):
    return [tokenizer.decode(ids) for ids, _ in examples_of(chat(source, tokenizer).train_dataloader())]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_is_trained_once_and_whole_after_its_generation_prompt(name, kind):
    family = FAMILIES[name]
    records = [chat_templates.conversation(family, seed) | {"seed": seed} for seed in range(12)]
    # Every other record has its arguments as JSON text.
    stored = [each | {"messages": with_arguments_as_text(each["messages"])} for each in records[::2]] + records[1::2]
    data = chat(stored, chat_templates.tokenizer(name, kind), metadata={"keys": ["seed"]})
    saved = data.describe().load_tokenizer()
    turns = turns_of(data)
    after = {tuple(prompt): text for prompt, text in turns}
    assert len(after) == len(turns)
    for record in records:
        messages = with_arguments_as_text(record["messages"]) if family.arguments_as_text else record["messages"]
        options = {"tools": record["tools"], "metadata": {"seed": record["seed"]}}
        for index, message in enumerate(record["messages"]):
            if message["role"] != "assistant":
                continue
            prompt = saved.apply_chat_template(messages[:index], add_generation_prompt=True, **options)["input_ids"]
            text = after.pop(tuple(prompt))
            arguments = [
                json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in message.get("tool_calls", ())
            ]
            for part in (message["content"], message.get("reasoning_content", ""), *arguments):
                assert saved.decode(saved.encode(part)) in text
            assert text.endswith(family.ends)
            whole = saved.decode(prompt) + text
            assert whole.count("<think>") - whole.count("</think>") == 0
            if name != "deepseek":  # Its template cannot write the turn that follows its prompt.
                finished = saved.decode(saved.apply_chat_template(messages[: index + 1], **options)["input_ids"])
                end = "" if family.writes_ends else family.ends["tool_calls" in message]
                assert (finished.rstrip() + end).endswith(text)
    assert not after


@pytest.mark.parametrize(("name", "count"), [("qwen 2.5", 1), ("llama 3", 1), ("gemma", 1), ("glm", 1), ("qwen 3", 3)])
def test_turns_share_an_example_where_they_can(name, count):
    assert len(texts([{"messages": [USER, ANSWER] * 3}], chat_templates.tokenizer(name))) == count


def test_a_conversations_examples_are_held_out_together_and_cut_one_by_one():
    records = [chat_templates.conversation(FAMILIES["gemma"], seed) for seed in range(20)]
    data = chat(records, chat_templates.tokenizer("qwen 3"), validation_fraction=0.3)
    train, held_out = (data.pipeline.required_split(name).table[:]["number"] for name in ("train", "validation"))
    assert len(set(held_out)) < len(held_out) and not set(train) & set(held_out)

    long = chat([{"messages": [USER, ANSWER] * 3}], chat_templates.tokenizer("qwen 3"))
    first, second, _ = examples_of(long.train_dataloader())
    long.seq_len = len(second[0])
    assert examples_of(long.train_dataloader()) == [first, second]
    assert long.preview(rows=0).summary["cut_examples"] == 1


def test_a_turn_does_not_change_the_last_token_of_its_prompt():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate([*alphabet, "ĊĊ"])}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merging = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    merging.add_tokens(["<|im_start|>"], special_tokens=True)
    merging.chat_template = tiny_chat.TEMPLATES["chatml"][0]
    messages = [USER, ANSWER | {"content": "\nsalt"}, USER, ANSWER]
    prompts = [merging.apply_chat_template(messages[:stop], add_generation_prompt=True)["input_ids"] for stop in (1, 3)]
    turns = turns_of(chat([{"messages": messages}], merging))
    assert [prompt for prompt, _ in turns] == prompts
    assert [text.replace(" ", "") for _, text in turns] == ["Ċsalt<|im_end|>", "leftĠOban<|im_end|>"]


def test_normalised_control_tokens_are_tokens_in_training_and_in_the_export():
    pieces = ["<unk>", "<s>", "</s>", "▁", "\n", *map(chr, range(33, 127))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.add_special_tokens([AddedToken(piece, normalized=True, special=True) for piece in pieces[:3]])
    legacy = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    data = chat([{"messages": [USER, ANSWER]}], legacy, add_characters=False)
    ((ids, _),) = examples_of(data.train_dataloader())
    assert "".join(pieces[token] for token in ids) == "<s>▁User:\nthe▁ferry\nAssistant:\nleft▁Oban</s>▁\n"
    assert data.describe().load_tokenizer().apply_chat_template([USER, ANSWER])["input_ids"] == ids


def test_a_template_without_a_generation_prompt_is_exported_with_one():
    template = "{% for m in messages %}{{ m.role }} says {{ m.content }}{{ eos_token }}{% endfor %}"
    data = chat([{"messages": [USER, ANSWER]}], chat_template=template)
    prompt = data.describe().load_tokenizer().apply_chat_template([USER], add_generation_prompt=True)["input_ids"]
    assert turns_of(data) == [(prompt, " left Oban<|endoftext|>")]
    assert QWEN.decode(prompt).endswith("assistant says")


def test_where_the_next_role_ends_a_turn_it_is_a_target_and_a_stop_token():
    glm = chat_templates.tokenizer("glm")
    data = chat([{"messages": [USER, CALL, RESULT, ANSWER]}], glm)
    assert [text for _, text in turns_of(data)] == [
        '<think></think><call>tide {"port": "Oban"}</call><|observation|>',
        "<think></think>left Oban<|user|>",
    ]
    described = data.describe()
    assert glm.decode([described.end_of_turn_id, described.end_of_call_id]) == "<|user|><|observation|>"


@pytest.mark.parametrize("name_in_template", ["reasoning_content", "thinking"])
def test_reasoning_is_trained_on_whatever_the_record_and_the_template_call_it(name_in_template):
    source = chat_templates.tokenizer("gpt-oss").chat_template.replace("reasoning_content", name_in_template)
    parts = [{"type": "thinking", "thinking": "dawn"}, {"type": "text", "text": "left Oban"}]
    turns = [{"reasoning_content": "dawn"}, {"reasoning": "dawn"}, {"thinking": "dawn"}, {"content": parts}]
    records = [{"messages": [USER, ANSWER | turn]} for turn in turns]
    expected = "<|channel|>analysis dawn<|im_end|><|im_start|>assistant<|channel|>final left Oban<|endoftext|>"
    assert [text for _, text in turns_of(chat(records, chat_template=source))] == [expected] * 4


def test_a_prefix_keeps_the_first_token_of_a_template_for_tools_that_has_no_bos():
    named = chat_templates.tokenizer.__wrapped__("qwen 2.5")
    named.chat_template = {"default": "{{ bos_token }}" + QWEN.chat_template, "tool_use": QWEN.chat_template}
    records = [{"messages": [USER, ANSWER], "tools": tools, "source": "log"} for tools in (None, TOOLS)]
    data = chat(records, named, metadata={"keys": ["source"]})
    saved = data.describe().load_tokenizer()
    for record, (ids, _) in zip(records, examples_of(data.train_dataloader()), strict=True):
        expected = saved.apply_chat_template(record["messages"], tools=record["tools"], metadata={"source": "log"})
        assert ids == expected["input_ids"]


def test_variables_and_documents_reach_the_template():
    record = {"messages": [USER, ANSWER], "chat_template_kwargs": '{"enable_thinking": false}'}
    assert written([record], chat_templates.tokenizer("qwen 3")) == ["left Oban<|im_end|>"]
    record["messages"] = [USER, ANSWER | {"reasoning_content": "dawn"}]
    with pytest.raises(MetalmError, match="turn 2, it cannot follow the generation prompt"):
        written([record], chat_templates.tokenizer("qwen 3"))
    citing = tiny_chat.tokenizer("{{ documents[0].text if documents }}" + tiny_chat.TEMPLATES["chatml"][0])
    (text,) = texts([{"messages": [USER, ANSWER], "documents": [{"title": "log", "text": "salt"}]}], citing)
    assert text.startswith("salt<|im_start|>user")


@pytest.mark.parametrize(
    ("name", "messages", "part"),
    [
        ("gemma", [USER, ANSWER, {"role": "system", "content": "the"}, USER, ANSWER], r"turn 3 \(system\)"),
        ("mistral", [{"role": "developer", "content": "the"}, USER, ANSWER], r"turn 1 \(developer\)"),
        ("gemma", [USER, CALL | {"weight": 0}, RESULT, ANSWER], "the tool calls of turn 2"),
        ("gpt-oss", [USER, CALL | {"tool_calls": CALL["tool_calls"] * 2}], "the tool calls of turn 2"),
    ],
)
def test_what_the_template_drops_makes_a_bad_record(name, messages, part):
    with pytest.raises(MetalmError, match=f"row 1: the chat template leaves out {part}"):
        written([{"messages": messages}], chat_templates.tokenizer(name))


@pytest.mark.parametrize("name", ["qwen 2.5", "mistral", "deepseek"])
def test_every_layout_of_a_call_gives_one_example(name):
    turns = [("human", "the ferry"), ("function_call", json.dumps(FUNCTION)), ("observation", RESULT["content"])]
    flat_tools = [tool["function"] for tool in TOOLS]
    records = [
        {"messages": [USER, CALL, RESULT], "tools": TOOLS},
        {"messages": with_arguments_as_text([USER, CALL, RESULT | {"content": {"high": 6}}]), "tools": TOOLS},
        {"messages": [USER, {"role": "assistant", "function_call": FUNCTION}, RESULT | {"role": "function"}]}
        | {"functions": flat_tools},
        {"messages": [{"from": speaker, "value": text} for speaker, text in turns], "tools": json.dumps(flat_tools)},
    ]
    records = [record | {"messages": [*record["messages"], ANSWER]} for record in records]
    rendered = texts(records, chat_templates.tokenizer(name))
    assert rendered == rendered[: len(rendered) // 4] * 4
    assert '<call>tide {"port": "Oban"}</call>' in rendered[-1] and RESULT["content"] in rendered[-1]


def test_a_result_that_is_an_object_is_encoded_once():
    (text,) = texts(
        [{"messages": [USER, CALL, RESULT | {"content": [{"high": 6}]}, ANSWER]}], chat_templates.tokenizer("gpt-oss")
    )
    assert 'tide [{"high": 6}]<|im_end|>' in text


def test_alpaca_records_parts_and_other_names_for_a_weight():
    alpaca = {"instruction": "the", "input": "ferry", "output": "left Oban", "history": [["the ferry", "left Oban"]]}
    assert texts([alpaca]) == texts([{"messages": [USER, ANSWER, USER | {"content": "the\n\nferry"}, ANSWER]}])
    parts = [{"type": "reasoning", "text": "dawn"}, {"type": "text", "value": "salt"}]
    ignored = [USER, ANSWER | {"train": False}, USER, ANSWER | {"loss_weight": 0.0}]
    record = {"messages": [*ignored, USER, ANSWER | {"content": parts}]}
    assert written([record], chat_templates.tokenizer("qwen 3")) == ["<think>\ndawn\n</think>\n\nsalt<|im_end|>"]


def calling(**arguments):
    function = {"name": "tide", "arguments": arguments}
    tool = {"name": "tide", "parameters": {"properties": {name: {"type": "string"} for name in arguments}}}
    return {"messages": [USER, CALL | {"tool_calls": [{"function": function}]}], "tools": [{"function": tool}]}


def test_other_rows_fields_are_no_part_of_a_call_and_a_null_in_json_is(tmp_path):
    import pyarrow.parquet

    records = [calling(port="Oban"), calling(route="Mull")]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet")
    assert texts(tmp_path / "chats.parquet") == texts(datasets.Dataset(table)) == texts(records)
    assert written([calling(port=None)]) == ['<call>tide {"port": null}</call><|im_end|>']


def test_columns_of_json_are_decoded_once_from_wherever_they_come(tmp_path):
    records = [calling(port="Oban") | {"text": "salt", "source": source} for source in ("log", 7, {"sea": "calm"})]
    features = {"messages": datasets.List(datasets.Json()), "tools": datasets.Json(), "source": datasets.Json()}
    rows = datasets.Dataset.from_list(records, datasets.Features(features | {"text": datasets.Value("string")}))
    rows.to_parquet(tmp_path / "hub" / "train.parquet")
    rows.save_to_disk(tmp_path / "saved")

    def documents(source):
        settings = {"tokenizer": tiny.tokenizer(), "metadata": {"keys": ["source"]}, "validation_fraction": 0}
        return examples_of(MetadataDataModule(source, **settings).train_dataloader())

    for source in (rows, tmp_path / "hub" / "train.parquet", tmp_path / "saved", {"name": str(tmp_path / "hub")}):
        assert texts(source) == texts(records)
        assert documents(source) == documents(records)
