// A game's loop at 60 Hz, in which four characters answer the player from one model. No frame waits for the
// model, and the program ends by telling how long its polls took. CMakeLists.txt builds it.
#include <algorithm>
#include <chrono>
#include <iostream>
#include <phobos.hpp>
#include <string>
#include <thread>
#include <utility>
#include <vector>

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr auto FRAME = std::chrono::nanoseconds(1'000'000'000 / 60);
constexpr const char *TRADES[] = {"smith", "guard", "baker", "witch"};
constexpr const char *QUESTIONS[] = {"Who are you?", "What is new in town?"};

class Character {
public:
    Character(const phobos::Model &model, const std::string &trade)
        : trade_(trade), session_(phobos::Session::create(model).value()) {
        messages_.add(PHOBOS_ROLE_SYSTEM, "You are the village's " + trade + ". Be brief.").value();
        options_.set_max_tokens(32);
        options_.set_thinking(false);
        ask();
    }

    bool is_speaking() const { return answered_ < std::size(QUESTIONS); }

    // Takes all that the model has written since the last frame.
    void update(std::vector<Milliseconds> &polls) {
        while (is_speaking()) {
            const auto start = Clock::now();
            const auto piece = session_.poll().value();
            polls.push_back(Clock::now() - start);
            if (!piece) return finish_line();
            if (piece->empty()) return;
            line_ += *piece;
        }
    }

private:
    // This only starts the reply. The session has the earlier turns, so the model reads just the new one.
    void ask() {
        messages_.add(PHOBOS_ROLE_USER, QUESTIONS[answered_]).value();
        session_.chat(messages_, options_).value();
    }

    void finish_line() {
        std::cout << '[' << trade_ << "] " << std::exchange(line_, {}) << std::endl;
        messages_.add_reply(session_).value();
        ++answered_;
        if (is_speaking()) ask();
    }

    std::string trade_, line_;
    phobos::Session session_;
    phobos::Messages messages_;
    phobos::GenerateOptions options_;
    size_t answered_ = 0;
};

static phobos::Model load(const char *path) {
    phobos::LoadOptions options;
    options.set_context(512);
    options.set_sequences(std::size(TRADES));
    // If there is no card, the game keeps half of the processor.
    options.set_threads(std::max(1u, std::thread::hardware_concurrency() / 2));
    auto model = phobos::Model::load(path, options).value();
    // On a card, the model gets a quarter of each frame.
    model.set_pace(4, Milliseconds(FRAME).count()).value();
    std::cerr << model.name() << " runs on " << model.device() << '\n';
    if (!model.fallback_reason().empty()) std::cerr << "not on a card: " << model.fallback_reason() << '\n';
    return model;
}

static void play(const phobos::Model &model) {
    std::vector<Character> characters;
    for (const char *trade : TRADES) characters.emplace_back(model, trade);

    std::vector<Milliseconds> polls;
    const auto is_speaking = [](const Character &character) { return character.is_speaking(); };
    for (auto next_frame = Clock::now(); std::any_of(characters.begin(), characters.end(), is_speaking);) {
        for (Character &character : characters) character.update(polls);
        // A game would simulate and draw here.
        std::this_thread::sleep_until(next_frame += FRAME);
    }

    std::sort(polls.begin(), polls.end());
    std::cout << polls.size() << " polls, in ms: median " << polls[polls.size() / 2].count()
              << ", 99th percentile " << polls[polls.size() * 99 / 100].count() << ", slowest "
              << polls.back().count() << '\n';
}

int main(int argc, char **argv) {
    if (argc != 2) return std::cerr << "usage: game_loop MODEL\n", 2;
    try {
        play(load(argv[1]));
    } catch (const phobos::Error &error) {
        return std::cerr << "error: " << error.what() << '\n', 1;
    }
}
