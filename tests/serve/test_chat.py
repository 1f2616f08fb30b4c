"""OpenAI's protocol, by its own client; and the server with an endpoint as its model."""

import base64

import pytest

from modcap import Captioner
from modcap.serve import access

openai = pytest.importorskip("openai")


@pytest.fixture
def image(scenes):
    return scenes.train[0].image.read_bytes()


def client_of(server, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.root}v1", api_key=key, max_retries=0, http_client=direct)


def asking(*images, text="What is this?"):
    urls = [
        own if isinstance(own, str) else f"data:image/png;base64,{base64.b64encode(own).decode()}" for own in images
    ]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"model": "any", "messages": [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]}


def test_the_client_gets_the_models_caption_whole_or_as_a_stream(start, captioner, image):
    client, expected = client_of(start(prepend="ohwx,")), f"ohwx, {captioner.caption(image)[0].text}"
    assert [model.id for model in client.models.list()] == ["pcsftr"]
    answer = client.chat.completions.create(**asking(image), temperature=0.7, max_tokens=300)
    openai.types.chat.ChatCompletion.model_validate(answer.to_dict())
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (expected, "stop")
    with_nulls = asking(image)
    words, picture = with_nulls["messages"][0]["content"]
    words["image_url"] = picture["text"] = None
    with client.chat.completions.stream(**with_nulls) as stream:
        assert stream.get_final_completion().choices[0].message.content == expected


def test_bad_requests_are_told_why_and_no_url_is_fetched(start, image, stand_in, scenes, monkeypatch):
    server = start()
    monkeypatch.setattr(access, "MAX_UPLOAD_BYTES", 2**20)
    with stand_in() as other:
        for request, status, reason in [
            (asking(f"{other.url}/models"), 400, "fetches no URL"),
            (asking(scenes.train[0].image.as_uri()), 400, "fetches no URL"),
            (asking(), 400, "the message has 0"),
            (asking(image, image), 400, "the message has 2"),
            (asking("data:image/png;base64,a"), 400, "not base64"),
            (asking(b"words"), 422, "not an image"),
            (asking(image, text="a" * 20_001), 400, "Shorten"),
            (asking(image) | {"n": 2}, 400, "n: "),
            ({"model": "any", "messages": "a cat"}, 400, "messages: "),
            (asking(bytes(2**20)), 413, "at most 1 MB"),
        ]:
            with pytest.raises(openai.APIStatusError) as refusal:
                client_of(server).chat.completions.create(**request)
            assert (refusal.value.status_code, reason in refusal.value.body["message"]) == (status, True), reason
    assert other.fetched == []
    assert "Invalid JSON" in server.post("v1/chat/completions", data="{").json()["error"]["message"]


def test_the_token_is_the_clients_key_and_modcap_is_its_own_client(start, captioner, image, monkeypatch):
    monkeypatch.setenv("MODCAP_TOKEN", "open-sesame")
    server = start()
    with pytest.raises(openai.AuthenticationError):
        client_of(server, "wrong").chat.completions.create(**asking(image))
    monkeypatch.setenv("MODCAP_API_KEY", "open-sesame")
    assert Captioner.load("openai:pcsftr", endpoint=f"{server.root}v1").caption(image)[0].text


def test_the_token_can_be_entered_on_the_docs_page(start, browser, monkeypatch):
    monkeypatch.setenv("MODCAP_TOKEN", "open-sesame")
    with browser.new_page() as page:
        page.goto(f"{start().root}docs")
        page.get_by_role("button", name="Authorize").first.click()
        page.locator(".modal-ux input").fill("open-sesame")
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".btn-done").click()
        page.get_by_text("List the one model").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response("**/v1/models") as answer:
            page.get_by_role("button", name="Execute").click()
        assert answer.value.status == 200


def test_a_requests_words_replace_the_servers_prompt(start, stand_in, image):
    with stand_in() as teacher:
        teacher.answer = lambda request: request.prompt
        server = start(model="openai:m", loading={"endpoint": teacher.url}, prompt="Describe {name}.")
        assert server.upload(image).json()["captions"] == [
            {"image": "0.png", "caption": "Describe 0.", "confidence": None}
        ]
        request = asking(image, text="Who is {name}?")
        request["messages"] = [{"role": "system", "content": "Be brief."}, *request["messages"]]
        answer = client_of(server).chat.completions.create(**request)
    assert answer.choices[0].message.content == "Be brief.\nWho is {name}?"


def test_a_folder_is_reviewed_through_an_endpoint_and_again_for_other_wording(serving, stand_in, folder):
    with stand_in() as teacher:
        teacher.answer = lambda request: f"{request.prompt.split()[0]}\n\nIt is small."
        flags = {"model": "openai:m", "loading": {"endpoint": teacher.url}, "prompt": "{name}.", "length": "long"}
        for prepend, requests in [("ohwx,", 12), ("ohwx,", 12), ("sks,", 24)]:
            with serving(folder, prepend=prepend, **flags) as server:
                server.captioned()
                assert len(server.find(order="worth")) == 12
                rows = server.get("api/export?format=json").json()
            assert [row["caption"] for row in rows] == [f"{prepend} {n:02}. It is small." for n in range(12)]
            assert len(teacher.requests) == requests
