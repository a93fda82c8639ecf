"""The visualizer in headless Chromium. PHOBOS_TEST_SCREENSHOTS names a folder for a picture of each test."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[3]
PHOBOS = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/phobos"
KERNELS = ROOT / "examples/kernels"
GEMM = KERNELS / "gemm_f16_f32.ph"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

VISIT_STEPS = """() => {
  const slider = document.getElementById("slider");
  const stride = Math.ceil(slider.max / 40) || 1;
  for (let at = 0; at <= slider.max; at += stride) {
    slider.value = at;
    slider.dispatchEvent(new Event("input"));
    const text = document.getElementById("run").textContent;
    if (/undefined|\\[object|NaN:|:NaN/.test(text)) throw new Error(`step ${at}: ${text}`);
  }
}"""

# The colour at a share of a canvas's width and height, by its name in the style sheet.
COLOR_AT = """(canvas, [x, y]) => {
  const pixel = canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data;
  const hex = "#" + [...pixel.slice(0, 3)].map((part) => part.toString(16).padStart(2, "0")).join("");
  const names = ["well", "past", "read", "write", "read-pale", "write-pale", "bad"];
  return names.find((name) => getComputedStyle(canvas).getPropertyValue(`--${name}`) === hex);
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.fixture
def visualize(browser, tmp_path, request):
    """Opens the page of a file or a text. An error, a dialog or a request for more fails the test."""
    page, out, problems = browser.new_page(viewport={"width": 1280, "height": 900}), tmp_path / "k.html", []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url == out.as_uri() or problems.append(sent.url))

    def open_page(kernel, flags=""):
        if isinstance(kernel, str):
            (tmp_path / "k.ph").write_text(kernel)
            kernel = tmp_path / "k.ph"
        subprocess.run([PHOBOS, "visualize", kernel, "-o", out, *flags.split()], check=True)
        assert out.stat().st_size < 5_000_000
        page.goto(out.as_uri())
        expect(page.locator("#story")).not_to_be_empty()
        return page

    yield open_page
    if folder := os.environ.get("PHOBOS_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert problems == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def color_at(page, tensor, x, y):
    return page.get_by_label(f"The parts of {tensor} that").evaluate(COLOR_AT, [x, y])


@pytest.mark.parametrize("name", sorted(path.name for path in KERNELS.glob("*.ph")))
def test_every_example_draws_its_steps_and_stages(visualize, name):
    flags = "--arg flags=0 --arg failed=0 --chip sm_90" if name == "prefill_q4k.ph" else ""
    page = visualize(KERNELS / name, flags)
    for chip in page.locator("#chips button").all():
        chip.click()
        press(page, "Run")
        expect(page.locator("#fault")).to_be_hidden()
        page.evaluate(VISIT_STEPS)
        press(page, "Compiler")
        page.get_by_text("Syntax tree", exact=True).first.click()
        for _ in range(page.locator("#stages tr").count()):
            page.keyboard.press("ArrowRight")
        expect(page.locator("#listing")).to_contain_text(".entry")


def test_keys_and_the_slider_move_both_ways(visualize):
    page = visualize(KERNELS / "rows.ph", "--grid 2")
    story, line = page.locator("#story"), page.locator("#run-source .current")
    for key, told, shown in [
        ("ArrowRight", "read x[0, 0:512]; write 2 KiB of shared memory", "var xs"),
        ("Shift+ArrowRight", "reach a barrier", "if row < N"),
        ("]", "Block 1, line 7", "let row"),
        ("ArrowLeft", "write y[0:4]", "y[row] = whole"),
        ("End", "write y[4:8]", "y[row] = whole"),
        ("[", "Block 1, line 7", "let row"),
        ("Home", "Block 0, line 7", "let row"),
    ]:
        page.keyboard.press(key)
        expect(story).to_contain_text(told)
        expect(line).to_contain_text(shown)
    page.locator("#slider").fill("7")
    expect(line).to_contain_text("let at")
    page.get_by_title("thread 37:").click()
    expect(page.locator("#variables tr", has_text="at").last).to_have_text("ati3220")
    page.keyboard.press("Space")
    expect(story).to_contain_text("Block 1", timeout=30_000)


def test_a_block_lights_its_own_tiles(visualize):
    page = visualize(GEMM, "--chip sm_86")
    press(page, "block (1, 0)")
    page.locator("#run-source .row", has_text="total +=").click()
    expect(page.locator("#story")).to_contain_text("read A[128:256, 0:64] and B[0:64, 0:256]")
    assert [color_at(page, "A", *at) for at in [(0.1, 0.7), (0.6, 0.7), (0.1, 0.2)]] == [
        "read",
        "read-pale",
        "past",
    ]
    assert [color_at(page, "C", *at) for at in [(0.2, 0.7), (0.7, 0.7)]] == ["write-pale", "well"]
    expect(page.locator("#tile")).to_contain_text("Thread 0 holds the 128 dark elements")


def test_chips_show_their_instructions_at_the_line_of_the_product(visualize):
    page = visualize(GEMM)
    press(page, "Compiler")
    page.locator("#compiler-source .row", has_text="total +=").click()
    expect(page.locator("#graph .dot.current").last).to_be_visible()
    page.locator("#stages tr", has_text="PTX").click()
    for chip, expected in [("sm_75", []), ("sm_86", ["cp.async.cg"]), ("sm_90", ["wgmma.mma_async"])]:
        press(page, chip)
        rows = "".join(page.locator("#listing .current").all_inner_texts())
        assert rows and [name for name in ["cp.async.cg", "wgmma.mma_async"] if name in rows] == expected
    page.locator("#listing .row", has_text="st.global").first.click()
    expect(page.locator("#compiler-source .current")).to_contain_text("= total")


def test_a_race_is_shown_at_both_its_lines(visualize):
    page = visualize("""@launch(64) @grid(2)
        kernel k(y: tensor<f32>[128]) {
          shared seen: tensor<f32>[64]
          seen[ctx.thread] = 1.0
          y[ctx.thread] = seen[63 - ctx.thread]
        }""")
    expect(page.locator("#fault")).to_contain_text("race: reads byte 252 of shared `seen`")
    expect(page.locator("#run-source .faulty")).to_have_count(2)
    expect(page.locator("#warps .faulty")).to_have_count(2)
    page.get_by_role("button", name="thread 63, line 4").click()
    expect(page.locator("#story")).to_contain_text("line 4: all 64 threads write 256 B of shared memory")


def test_an_overrun_is_marked_on_its_tensor(visualize):
    page = visualize("@grid(1) kernel k(y: tensor<f32>[128]) { y[ctx.thread + 1] = 1.0 }")
    expect(page.locator("#tensors")).to_contain_text("element 128, 1 past the last")
    assert color_at(page, "y", 0.988, 0.5) == "bad"


def test_a_large_run_says_that_it_is_sampled(visualize):
    page = visualize(KERNELS / "saxpy.ph", "--size N=4000000")
    expect(page.locator("#sampled")).to_contain_text("of 3,907 blocks can be followed step by step")
    page.evaluate(VISIT_STEPS)


@pytest.mark.parametrize("flags", ["", "--size N=0"])
def test_a_kernel_that_does_nothing_has_a_page(visualize, flags):
    page = visualize("@grid(N) kernel k(y: tensor<f32>[N]) {}", flags)
    page.keyboard.press("End")
    expect(page.locator("#story")).to_contain_text("no instruction")


def test_source_text_stays_text(visualize):
    markup = "</script><img src=x onerror=alert(1)><b>&amp;"
    page = visualize(f"""// {markup}
        @grid(1) kernel k(y: tensor<f32>[N]) {{
          if chip.async_copy {{ print("{markup}") }} else {{ require(false, "{markup}") }}
          assert(N < 0, "{markup}")
        }}""")
    for panel in ["#run-source", "#printed", "#fault", "#story"]:
        expect(page.locator(panel)).to_contain_text(markup)
    press(page, "Compiler")
    expect(page.locator("#listing")).to_contain_text(markup)
    press(page, "sm_75")
    expect(page.locator("#error")).to_contain_text(markup)
    expect(page.locator("img")).to_have_count(0)


@pytest.mark.parametrize("width", [360, 768, 1920])
def test_nothing_is_wider_than_the_window(visualize, width):
    page = visualize(KERNELS / "attention_f16.ph", "--chip sm_86,sm_90")
    page.set_viewport_size({"width": width, "height": 800})
    page.locator("#slider").fill("30")
    for view in ["Compiler", "Run"]:
        press(page, view)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
