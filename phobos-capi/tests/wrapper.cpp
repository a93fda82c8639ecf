// phobos.hpp, with exceptions off. Takes the path of a model that thinks "Hm", says "One moment." and calls add,
// and a path to save to.
#include <algorithm>
#include <cassert>
#include <phobos.hpp>
#include <string>
#include <thread>

using namespace phobos;

// A worker waits on a paused model, while this thread uses its session.
static void share(const Model &model, const char *save) {
    auto session = Session::create(model).value();
    assert(session.set_cache_salt("player 1") && session.complete("Hello") && model.pause());
    std::thread worker([&] { assert(!session.next().value()); });
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    assert(session.save(save) && session.tokens().empty() && session.usage().generated == 0);
    session.cancel();
    worker.join();
    assert(session.finish_reason() == PHOBOS_FINISH_CANCELLED && model.resume());
}

static void chat(const char *path, const char *save) {
    const auto absent = Model::load("absent.gguf");
    assert(!absent && absent.error().code() == PHOBOS_ERROR_IO);
    assert(std::string_view(absent.error().what()).find("absent.gguf") == 0);

    LoadOptions loading;
    assert(!loading.set_device("abacus") && loading.set_device("cpu"));
    loading.set_context(256);
    loading.set_sequences(4);
    const auto model = Model::load(path, loading).value();
    assert(model.context() == 256 && model.fallback_reason().empty() && !model.device().empty());

    share(model, save);

    Messages messages;
    GenerateOptions options;
    options.set_logprobs(1);
    auto session = Session::create(model).value();
    assert(messages.add(PHOBOS_ROLE_USER, {}) && options.add_tool(R"({"name": "add"})"));
    assert(session.chat(messages, options));
    std::string seen;
    for (Event event; (event = session.next_event().value()).kind != PHOBOS_EVENT_END;) {
        seen += std::to_string(event.kind).append(event.text);
    }
    assert(seen == "2Hm1One1 moment.3add" && session.finish_reason() == PHOBOS_FINISH_TOOL_CALLS);
    assert(session.logprob(0).value().token == session.logprob(0, 1).value().token);
    const AnswerToken second = session.answer_token(1).value();
    assert(session.answer_token_count() == 2 && !session.answer_token(2));
    assert(second.index == 2 && second.start == 4 && second.end == 11);
    const ToolCall call = *session.tool_call(0);
    assert(call.name == "add" && call.arguments == R"({"a":7})" && !session.tool_call(1));
    const std::string id(call.id);
    assert(messages.add_reply(session) && messages.add_tool_result(id, "8"));

    assert(session.save(save));
    session = Session::restore(model, save).value().fork().value();
    assert(session.chat(messages, options));
    seen.clear();
    while (const auto piece = session.next().value()) seen += *piece;
    assert(seen == "One moment." && session.usage().cached > 0);

    assert(session.complete("a"));
    Canceller::create(session).value().cancel();
    assert(!session.next().value() && session.finish_reason() == PHOBOS_FINISH_CANCELLED);
}

// The answer to a conversation that ends with the start of one, or else the error.
static std::string go_on(const Model &model, const GenerateOptions &options) {
    Messages messages;
    auto session = Session::create(model).value();
    assert(messages.add(PHOBOS_ROLE_USER, "u") && messages.add(PHOBOS_ROLE_ASSISTANT, "So"));
    if (const auto started = session.chat(messages, options); !started) return started.error().what();
    std::string text;
    while (const auto piece = session.next().value()) text += *piece;
    return text;
}

static void steering(const char *path) {
    LoadOptions loading;
    assert(loading.set_device("cpu"));
    const auto model = Model::load(path, loading).value();
    GenerateOptions options;
    options.set_priority(1);
    options.set_max_tokens(1);
    assert(go_on(model, options) == "Hm");
    options.add_logit_bias('x', 1e6f);
    assert(go_on(model, options) == "x");
    // A new turn starts with thinking, unless the effort is none.
    options.set_continue_final_message(false);
    assert(go_on(model, options).empty());
    assert(options.set_reasoning_effort("none") && go_on(model, options) == "x");
    assert(options.set_template_variable("enable_thinking", "true") && go_on(model, options).empty());
    assert(options.set_template_variable("messages", "[]"));
    assert(go_on(model, options).find("`messages` cannot be replaced") != std::string::npos);
    assert(options.set_constraint(PHOBOS_CONSTRAINT_GBNF, "root ::= [a-z]"));
    assert(!options.set_constraint(PHOBOS_CONSTRAINT_GBNF, "root ::= absent"));
}

static void tokens(const char *path) {
    LoadOptions loading;
    assert(loading.set_device("cpu"));
    const auto model = Model::load_part(path, 0, UINT64_MAX, loading).value();
    assert(model.backend() == "cpu" && model.cuda_streams().empty() && model.tokenize("").value().empty());
    const Tokens prompt = model.tokenize("a b").value();
    assert(model.detokenize(prompt).value() == "a b" && !model.detokenize({UINT32_MAX}));
    Messages messages;
    assert(messages.add(PHOBOS_ROLE_USER, "a") && !model.chat_tokens(messages).value().empty());

    auto session = Session::create(model).value();
    const uint32_t next = session.feed(prompt).value();
    assert(session.tokens() == prompt);
    session.truncate(prompt.size() - 1);
    std::vector<float> logits(model.vocab_size());
    assert(session.score({prompt.back()}, logits.data(), logits.size()));
    assert(logits[next] == *std::max_element(logits.begin(), logits.end()));

    assert(!model.set_pace(-1, 16) && model.pause() && model.is_paused());
    assert(session.feed(prompt).error().code() == PHOBOS_ERROR_PAUSED && model.resume());

    LoadCanceller canceller;
    loading.set_canceller(canceller);
    canceller.cancel();
    assert(Model::load(path, loading).error().code() == PHOBOS_ERROR_CANCELLED);
}

static void launch() {
    const auto device = Device::create("sim").value();
    auto request = KernelRequest::from_text("k.ph", "param BY\n"
                                                    "kernel k(x: tensor<i32>[N], a: i32) {\n"
                                                    "    if ctx.thread < N { x[ctx.thread] = x[ctx.thread] * BY + a }\n"
                                                    "}").value();
    assert(request.set_constant("BY", "10"));
    int32_t values[] = {1, 2}, added = 3;
    auto buffer = Buffer::create(device, sizeof values).value();
    auto function = Function::create(device, request).value();
    assert(buffer.write(values, sizeof values) && function.set_tensor(0, PHOBOS_TYPE_I32, buffer, {2}));
    assert(function.set_scalar(1, PHOBOS_TYPE_I32, &added) && function.launch({1, 1, 1}));
    assert(buffer.read(values, sizeof values) && values[0] == 13 && values[1] == 23);
}

int main(int argc, char **argv) {
    assert(argc == 3);
    chat(argv[1], argv[2]);
    steering(argv[1]);
    tokens(argv[1]);
    launch();
}
