"""What aionn and the reference are both given. It is plain data, because the reference imports it too."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [MINILM, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"

LONG = " ".join(f"The ferry to island {number} leaves at dawn." for number in range(3000))
TEXTS = [
    "",
    " \n",
    "Good morning",
    "How many people live in Berlin?",
    "  Berlin has 3.5 million inhabitants.\n",
    "Straße, naïve café — İstanbul",
    "東京は日本の首都です。",
    "Москва, القاهرة, नई दिल्ली, 서울 🙂",
    "a [SEP] b </s>",
    LONG[:900],
    LONG,
    " " * 20_000 + "late words",
]
QUERIES = ["How many people live in Berlin?", "", LONG[:1500], LONG[500:20_000]]
# MiniLM with other modules: its pooling, whether that takes in the prompt, and whether a dense layer follows.
VARIANTS = {
    "cls": ("cls", True, True),
    "several": (("max", "mean_sqrt_len_tokens", "lasttoken"), True, False),
    "prompted": (("mean", "weightedmean"), False, False),
}
PROMPTS = {"query": "Represent this question: ", "document": ""}

CONVERSATIONS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Antworte auf Deutsch. {{ 7 * 7 }} {% raw %}"},
        {"role": "user", "content": " a < b && 東京 🙂\n\n"},
        {"role": "assistant", "content": "<think>Hm.</think>Ja."},
        {"role": "user", "content": ""},
    ],
]
# None is the model's own.
TEMPLATES = [
    None,
    """{{ bos_token }}
  {% for m in messages %}
    {% if m.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ '<|im_' + 'start|>' + (m | tojson) }}{% endgeneration %}
    {{ m.content.split('</think>')[-1] | trim }}{{ eos_token }}
  {% endfor %}
{% if add_generation_prompt and not tools %}{{ strftime_now('%Y')[:2] }}{% endif %}""",
]
