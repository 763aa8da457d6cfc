"""What is masked before anything is stored or shared, and what stays readable."""

import json
import re
import shlex
from urllib.parse import quote, quote_plus

import pytest
from msgspec.structs import replace

from trainmedic.collect import identity, secrets
from trainmedic.evidence import Location, Report
from trainmedic.logs import catalogue

# Each <> is a secret.
LABELLED = r"""
export AWS_SECRET_ACCESS_KEY=<> aws_access_key_id = <> AWS_SESSION_TOKEN: <>
{"accessToken": "<>", "SecretAccessKey":"<>", "privateKey": "<>", "db_pass": "<>"}
"{\"token\": \"<>\", \"lr\": 3}"
Namespace(hub_token='<>', pwd='<>', passphrase=b'<>', key='<>', max_tokens=5)
Command '['python', 'x.py', '--token', '<>', '--hf-token=<>']' returned 1
{'Authorization': 'Bearer <>', 'Cookie': '<>'} [(b'x-api-key', b'<>')]
Authorization: Token <>
Cookie: <>
curl -u bob:<> https://h/a?sv=1&sig=<>&token=<>&b=2
redis://:<>@cache:6379 postgresql://me:<>@db/x
password: str = "<>"
os.environ["WANDB_API_KEY"] = "<>"; os.getenv("HF_TOKEN", "<>")
login(token=os.environ.get("TOKEN", "<>"), auth=("<>", "<>"))
SECRET_KEY_BASE=<> HF_TOKEN_2=<> GITHUB_PAT=<> MYSQL_PWD=<> MY_PASS=<> hftoken=<> key=<>
--hfToken <> --pass <> --lr 3
machine h login me password <>
  wandb_api_key ........ <>
Invalid API key provided: <>
""".strip().splitlines()
LABELLED += ["\u2502 hub_token \u2502 <> \u2502", "\x1b[32m'token'\x1b[0m: \x1b[32m'<>'\x1b[0m"]


@pytest.mark.parametrize("text", LABELLED)
def test_a_value_with_a_telling_name(text):
    masked = text.replace("<>", "***")
    assert secrets.Secrets().scrub(text.replace("<>", "s3/c+r@t")) == masked
    assert secrets.Secrets().scrub(masked) == masked


@pytest.mark.parametrize("before", ["", "\\n", "%3D", "run_", "\x1b[1m"])
@pytest.mark.parametrize("token", ["hf_" + "aB" * 17, "ghr_" + "a1" * 18, "ASIA" + "A7" * 8, "nvapi-" + "x" * 20])
def test_a_token_of_a_known_form(before, token):
    assert secrets.Secrets().scrub(f"{before}{token} x") == f"{before}*** x"


@pytest.mark.parametrize("key", ["0123abcd" * 5, "aB3/Kd+Q" * 5])
def test_a_bare_key_of_wandb_or_aws(key):
    assert secrets.Secrets().scrub(f"login failed for '{key}'") == "login failed for '***'"


@pytest.mark.parametrize(
    "text",
    [
        "key = jax.random.split(key)[0]; token = batch['ids'][i]; token = next_one",
        "attend(query=q, key=k, value=v); sorted(x, key=lambda one: one); load(token=args.token)",
        "def login(key=None, use_auth_token=True): pass",
        "if token == eos or not token: raise KeyError('key', 'label')",
        "Missing key: model.layers.0.weight; backward pass: 3 s; eos_token='</s>' tokenizer=gpt2 PWD=/work",
        '{"bos_token_id": 1, "image_token_id": 32000} loss/token: 2.31 KeyError for key: 17',
        "password:\nTraceback",
        "unknown token: '<unk>', unexpected token: ; and cannot load credentials: no such file",
        "hf_hub_download_with_retries docker run -u 1000:1000 http://h:80/a@b",
        f"commit {'0123abcd' * 5} snapshots/{'0123abcd' * 5}/config.json",
    ],
)
def test_code_and_what_is_no_secret_stay(text):
    assert secrets.Secrets().scrub(text) == text


def test_an_argument_is_masked_to_its_end():
    given = ["--password=two words", "--token", "two words", "-u", "me:pw", "--use-auth", "--lr", "3"]
    assert identity.scrub_command(given) == ("--password=***", "--token", "***", "-u", "me:***", *given[-3:])


def knowing(arguments=(), **variables):
    known = secrets.Secrets()
    known.learn_process(arguments, variables)
    return known


@pytest.mark.parametrize(
    "value", ["PlumQuince", "medlar", "/plum7quince42", "plum and quince", "4711", "a'b\"c\\d", "pl\u00fcm & q/u?ince"]
)
def test_a_password_of_any_form_in_any_spelling(value):
    spellings = value, repr(value), ascii(value), json.dumps(value), quote_plus(value), shlex.quote(value)
    for known in (
        knowing(DB_PASSWORD=value),
        knowing(["--db-pw", value]),
        knowing([f"+db.password={value}"]),
        knowing(["sh", "-c", f"cd x && MY_PW={shlex.quote(value)} python a.py;true"]),
        knowing(["bash", "-lc", shlex.join(["sh", "-c", shlex.join(["train", f"--password={value}"])])]),
        knowing(DATABASE_URL=f"postgres://me:{quote(value, safe='')}@db/runs"),
    ):
        for spelling in (*spellings, repr(json.dumps(value))):
            assert re.sub("['\"]", "", known.scrub(f"refused {spelling} twice")) == "refused *** twice"


@pytest.mark.parametrize(
    "name", ["SERVICE_KEY", "ACME_KEY", "HF_TOKEN_ALICE", "DB_PASSWORD_PROD", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY"]
)
def test_names_of_secrets(name):
    assert knowing(**{name: "plum7quince42"}).scrub("no plum7quince42.") == "no ***."


@pytest.mark.parametrize(
    ("given", "value"),
    [
        ('{"db": {"password": "<>"}}', "plum quince"),
        ("db={password:<>,user:bob}", "plumquince"),
        ("host=db password=<> user=bob", "plumquince"),
        ("postgres://me@corp:<>@db/runs", "plum's quince"),
        ("OPENAI_KEY=<>", "medlar"),
        ("ACME_KEY=<>", "plum-7-quince"),
        ("HF_TOKEN=<>", "/plum/quince"),
        ("DB_PASSWORD=<>", "$plum.txt"),
    ],
)
def test_a_secret_inside_a_variable_or_an_argument(given, value):
    given = given.replace("<>", value)
    for known in (knowing([given]), knowing(SETTINGS=given)):
        assert known.scrub(f"no {value} here") == "no *** here"


def test_what_only_sounds_like_a_secret_stays():
    variables = {
        "TOKENIZERS_PARALLELISM": "false",
        "SORT_KEY": "loss",
        "FOO_KEY": "labels",
        "FIRST_PASS": "forward",
        "MODEL_KEY": "resnet50",
        "PWD": "/work/exp17abc",
        "OLDPWD": "/work/exp16abc",
        "HF_TOKEN_PATH": "/work/token1234",
        "GOOGLE_APPLICATION_CREDENTIALS": "/etc/keys/a1.json",
        "USE_AUTH_TOKEN": "True",
        "MAX_TOKEN_LENGTH": "20480000",
        "SSH_AUTH_SOCK": "/tmp/ssh-Xy12abCD/agent.7",
    }
    arguments = ["--max-tokens", "4096", "--sort-key", "loss", "--cache_key", "run-2030-02", "--eos-token", "</s>"]
    known = knowing([*arguments, "--use-auth", "train"], **variables)
    text = " ".join([*(f"{name}={value}" for name, value in variables.items() if "CRED" not in name), *arguments])
    text += " KeyError: 'labels' in train, no /etc/keys/a1.json"
    assert (known.scrub(text), known.scrub_arguments(arguments)) == (text, arguments)


def test_a_password_that_is_a_word_spares_names_and_labels():
    known = knowing(A_PASSWORD="train", B_PASSWORD="password", C_PASSWORD="proven", D_PASSWORD="main")
    assert known.scrub("train.py --train training, password=x1, 'train'") == "train.py --train training, ***=***, '***'"
    report = Report(cause="none", certainty="proven", summary="proven", locations=[Location("train", 1, "main")])
    assert secrets.masked(report, known) == replace(report, summary="***")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("no plum7qui...", "no ***..."),
        ("a plum7q ... ince42medlar b", "a *** ... *** b"),
        ("nce42medlar was refused", "*** was refused"),
        ("medlar and plum", "medlar and plum"),
    ],
)
def test_a_secret_that_was_cut(text, masked):
    assert knowing(HF_TOKEN="plum7quince42medlar").scrub(text) == masked


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("password: Plum7 Quince42\nlr: 3", "password: ***\nlr: 3"),
        ("[rank0]:   db_password: plum and quince, user: bob", "[rank0]:   db_password: ***, user: bob"),
        ("login with password: Plum7 Quince42 user=bob", "login with password: *** user=bob"),
        ("bad password: it is too short", "bad password: *** is too short"),
        ("DB_PASSWORD=plum python train.py", "DB_PASSWORD=*** python train.py"),
    ],
)
def test_a_printed_password_with_spaces(text, masked):
    assert secrets.Secrets().scrub(text) == masked == secrets.Secrets().scrub(masked)


def test_no_error_that_the_catalogue_knows_is_changed():
    texts = [text for known in catalogue.load() for text in (known.example, known.advice, *known.variants)]
    assert list(map(secrets.Secrets().scrub, texts)) == texts


def test_a_secret_that_the_job_was_handed_is_stored_nowhere(lab):
    job = "import os, sys; raise ValueError(f'neither {sys.argv[2]} nor {os.environ[\"HF_TOKEN\"]} works')"
    run = lab.run([*lab.python(job), "--token", "hunter2hunter2"], env={"HF_TOKEN": "hunter3hunter3"})
    stored = "".join(file.read_text() for file in run.folder.rglob("*.json"))
    assert "hunter" not in stored and "neither *** nor *** works" in stored


def test_a_secret_is_masked_in_a_text_that_was_seen_before_it_was_known():
    known, text = secrets.Secrets(), "/data/q7Zk2mP9xL4w/train.py"
    assert known.scrub(text) == known.scrub_name(text) == text

    known.learn_process((), {"API_TOKEN": "q7Zk2mP9xL4w"})

    assert known.scrub(text) == known.scrub_name(text) == "/data/***/train.py"
