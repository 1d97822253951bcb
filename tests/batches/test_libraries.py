import pytest
import tokenizers
import torch
import transformers
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.nn.utils import rnn
from torch_geometric import data as geometric

from oomguard.batches import Batch, CannotSplit, cloned, detached, tensors, to_device
from tests.batches.same import assert_same, run_split


@tensorclass
class Transition:
    state: torch.Tensor


def graph(nodes):
    edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    return geometric.Data(x=torch.randn(nodes, 3), edge_index=edges, y=torch.tensor([nodes]), name=str(nodes))


def hetero(nodes):
    data = geometric.HeteroData()
    data["a"].x, data["b"].x = torch.randn(nodes, 3), torch.randn(1, 3)
    data["a", "to", "b"].edge_index = torch.stack([torch.arange(nodes), torch.zeros(nodes).long()])
    return data


def rows(n):
    return torch.randn(n, 3)


KINDS = {
    "packed": (rows, lambda s: rnn.pack_sequence(s, enforce_sorted=False)),
    "sorted packed": (lambda n: rows(9 - n // 5), rnn.pack_sequence),
    "tensordict": (lambda n: TensorDict(a=rows(2), b={"c": rows(n)[0]}), lambda s: torch.stack(s)),
    "lazy stack": (lambda n: TensorDict(ragged=rows(n)), lazy_stack),
    "tensorclass": (lambda n: Transition(state=rows(2), batch_size=[]), lambda s: torch.stack(s)),
    "graphs": (graph, lambda s: geometric.Batch.from_data_list(s, follow_batch=["x"])),
    "hetero": (hetero, geometric.Batch.from_data_list),
}


def assert_same_tensors(actual, expected):
    assert type(actual).__name__ == type(expected).__name__
    assert_same(list(tensors(actual)), list(tensors(expected)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_librarys_batch_is_cut_joined_and_copied(kind):
    make, collate = KINDS[kind]
    samples, labels = [make(n) for n in (2, 4, 3, 6, 5)], torch.arange(5)
    data = collate(samples)
    batch = Batch((data, labels))
    parts = [batch.cut(0, 3), batch.cut(3, 5)]
    assert_same_tensors(parts[1][0], collate(samples[3:]))
    assert_same(parts[1][1], labels[3:])
    for same in (
        batch.whole()[0],
        run_split(lambda part: part, (data, labels), 3)[0][0],
        cloned(data),
        detached(data),
    ):
        assert_same_tensors(same, data)
    assert all(tensor.is_meta for tensor in tensors(to_device(data, "meta")))
    assert to_device(data, "cpu") is data
    next(tensors(cloned(data))).add_(1)
    assert batch.changed_field() is None
    next(tensors(data)).add_(1)
    assert batch.changed_field().startswith("batch[0]")


@pytest.mark.parametrize("kind", ["tensordict", "graphs"])
def test_a_step_may_set_a_librarys_fields(kind):
    make, collate = KINDS[kind]
    data = collate([make(2), make(3)])
    before, batch = cloned(data), Batch(data)
    for taken in (data, batch.whole(), batch.cut(0, 2)):
        taken["x"] = torch.zeros(2)
    assert_same_tensors(batch.whole(), before)


def test_a_list_of_graphs_is_a_list_of_samples():
    graphs = [graph(3), graph(3)]
    assert_same_tensors(Batch(graphs).cut(1, 2), graphs[1:])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("weight", lambda b: torch.ones(b.num_nodes)),
        ("edge_index", lambda b: b.edge_index.repeat(1, 2)),
        ("edge_index", lambda b: b.edge_index.flip(1)),
    ],
)
def test_graphs_changed_after_collation_are_refused(key, value):
    data = geometric.Batch.from_data_list([graph(3), graph(4)])
    data[key] = value(data)
    with pytest.raises(CannotSplit, match=key):
        Batch(data).cut(0, 1)


def test_one_graph_and_a_tensordict_without_a_batch_size_are_refused():
    assert "one graph" in Batch(graph(3)).refusal
    assert "batch_size" in Batch(TensorDict(x=rows(4))).refusal


@pytest.mark.parametrize("return_tensors", ["pt", "np", None])
def test_a_batch_encoding_keeps_its_methods(return_tensors):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, unk_token="_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    texts = ["a", "b a", "a b b"]
    whole, expected = (tokenizer(t, padding=True, return_tensors=return_tensors) for t in (texts, texts[1:]))
    part = Batch(whole).cut(1, 3)
    assert_same(part, expected)
    assert part.tokens(0) == expected.tokens(0)


def test_a_batch_feature_is_cut():
    pixels = torch.rand(4, 3, 2, 2)
    data = transformers.BatchFeature({"pixel_values": pixels}, skip_tensor_conversion=["names"])
    assert_same(Batch(data).cut(1, 3).pixel_values, pixels[1:3])


SMALL = {"vocab_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 8}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)),
    "mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**SMALL, intermediate_size=8, num_key_value_heads=2)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**SMALL, d_ff=8, decoder_start_token_id=0)
    ),
}


@pytest.mark.parametrize(("rows", "size"), [(4, 2), (3, 2), (2, 1), (6, 3)])
@pytest.mark.parametrize("name", MODELS)
def test_a_models_output_is_joined_with_its_cache(name, rows, size):
    model, ids = MODELS[name]().eval(), torch.randint(20, (rows, 5))

    def step(ids):
        return detached(model(input_ids=ids, labels=ids, output_hidden_states=True))

    (joined, stats), whole = run_split(step, ids, size), step(ids)
    assert type(joined) is type(whole) and list(joined) == list(whole) and not stats.caveats
    assert joined.logits is joined["logits"] and not joined.logits.requires_grad
    torch.testing.assert_close(list(tensors(joined)), list(tensors(whole)))
    assert joined.past_key_values.get_seq_length() == whole.past_key_values.get_seq_length()


def test_a_cache_given_as_input_is_cut_by_sample_not_by_layer():
    model, ids = MODELS["gpt2"]().eval(), torch.randint(20, (SMALL["num_hidden_layers"], 5))
    with torch.no_grad():
        batch = Batch({"input_ids": ids[:, 4:], "past_key_values": model(ids[:, :4]).past_key_values})
        torch.testing.assert_close(model(**batch.cut(1, 2)).logits, model(ids).logits[1:, 4:])
