"""What is masked before anything is stored or shared, and what stays readable."""

import pytest

from trainmedic.collect import identity, secrets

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
    assert secrets.scrub(text.replace("<>", "s3/c+r@t")) == masked
    assert secrets.scrub(masked) == masked


@pytest.mark.parametrize("before", ["", "\\n", "%3D", "run_", "\x1b[1m"])
@pytest.mark.parametrize("token", ["hf_" + "aB" * 17, "ghr_" + "a1" * 18, "ASIA" + "A7" * 8, "nvapi-" + "x" * 20])
def test_a_token_of_a_known_form(before, token):
    assert secrets.scrub(f"{before}{token} x") == f"{before}*** x"


@pytest.mark.parametrize("key", ["0123abcd" * 5, "aB3/Kd+Q" * 5])
def test_a_bare_key_of_wandb_or_aws(key):
    assert secrets.scrub(f"login failed for '{key}'") == "login failed for '***'"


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
        "hf_hub_download_with_retries docker run -u 1000:1000 http://h:80/a@b",
        f"commit {'0123abcd' * 5} snapshots/{'0123abcd' * 5}/config.json",
    ],
)
def test_code_and_what_is_no_secret_stay(text):
    assert secrets.scrub(text) == text


def test_an_argument_is_masked_to_its_end():
    given = ["--password=two words", "--token", "two words", "-u", "me:pw", "--use-auth", "--lr", "3"]
    assert identity.scrub_command(given) == ("--password=***", "--token", "***", "-u", "me:***", *given[-3:])


def test_only_what_cannot_be_other_text_is_sought_everywhere():
    variables = {"HF_TOKEN": "abc123abc123", "DB_PASS": "trainmedic", "PIN_SECRET": "1234567890", "KEY": "run-2030-01"}
    arguments = ["--credentials", "/etc/keys/a1.json", "--cache_key", "run-2030-02", "--token", "xyz789xyz789x"]
    assert secrets.handed_to(arguments, variables) == ["xyz789xyz789x", "abc123abc123"]


def test_a_secret_that_the_job_was_handed_is_stored_nowhere(lab):
    job = "import os, sys; raise ValueError(f'neither {sys.argv[2]} nor {os.environ[\"HF_TOKEN\"]} works')"
    run = lab.run([*lab.python(job), "--token", "hunter2hunter2"], env={"HF_TOKEN": "hunter3hunter3"})
    stored = "".join(file.read_text() for file in run.folder.rglob("*.json"))
    assert "hunter" not in stored and "neither *** nor *** works" in stored
