//! Seeded damage to an input. The fuzzers mix it with their own, and the tests use it alone.

/// Sizes at which arithmetic and limits go wrong.
const EDGES: [u64; 16] =
    [0, 1, 2, 3, 7, 16, 33, 64, 255, 1024, 65_536, 1 << 24, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, u64::MAX];

struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound.max(1)
    }
}

/// `input` with one edit. Text changes by words and lines, so that most results get past a lexer.
pub fn mutated(input: &[u8], seed: u64) -> Vec<u8> {
    let mut rng = Rng(seed.wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let edge = EDGES[rng.below(EDGES.len())];
    match str::from_utf8(input) {
        _ if input.is_empty() => edge.to_le_bytes().into(),
        Ok(text) if rng.below(4) == 0 => with_other_lines(text, &mut rng).into(),
        Ok(text) => with_another_word(text, edge, &mut rng).into(),
        Err(_) => with_another_field(input, edge, &mut rng),
    }
}

fn with_other_lines(text: &str, rng: &mut Rng) -> String {
    let mut lines: Vec<&str> = text.split_inclusive('\n').collect();
    let [a, b] = [(); 2].map(|()| rng.below(lines.len()));
    match rng.below(3) {
        0 => lines.swap(a, b),
        1 => lines.insert(a, lines[b]),
        _ => _ = lines.remove(a),
    }
    lines.concat()
}

fn with_another_word(text: &str, edge: u64, rng: &mut Rng) -> String {
    let is_name = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii();
    let words: Vec<&[u8]> = text.as_bytes().chunk_by(|&a, &b| is_name(a) && is_name(b)).collect();
    let places: Vec<usize> = (0..words.len()).filter(|&at| words[at] != b" ").collect();
    let Some(&at) = places.get(rng.below(places.len())) else { return edge.to_string() };
    let alike: Vec<&[u8]> =
        words.iter().copied().filter(|word| is_name(word[0]) == is_name(words[at][0])).collect();
    let number = edge.to_string();
    let is_numbered = words[at][0].is_ascii_digit() || rng.below(8) == 0;
    let word = if is_numbered { number.as_bytes() } else { alike[rng.below(alike.len())] };
    String::from_utf8_lossy(&[&words[..at], &[word], &words[at + 1..]].concat().concat()).into()
}

fn with_another_field(input: &[u8], edge: u64, rng: &mut Rng) -> Vec<u8> {
    // A count, size or type is usually small, so it shows as one byte before three zeros.
    let is_field = |&at: &usize| matches!(input[at..], [1..=255, 0, 0, 0, ..]);
    let start = rng.below(input.len());
    let at = (start..input.len()).find(is_field).filter(|_| rng.below(4) > 0).unwrap_or(start);
    let mut bytes = input.to_vec();
    match rng.below(8) {
        0 => bytes.truncate(at),
        1 => bytes[at] = bytes[at].wrapping_add(1),
        2 => bytes[at] = bytes[at].wrapping_sub(1),
        kind => {
            let field = bytes[at..].iter_mut().take(if kind == 3 { 8 } else { 4 });
            field.zip(edge.to_le_bytes()).for_each(|(byte, new)| *byte = new);
        }
    }
    bytes
}

/// Gives `check` each seed, and `rounds` damaged copies of each.
pub fn check_all(seeds: &[Vec<u8>], rounds: u64, check: fn(&[u8])) {
    for (index, seed) in (0..).zip(seeds) {
        for round in 0..=rounds {
            let edits = if round == 0 { 0 } else { 1 + round % 2 };
            let input =
                (0..edits).fold(seed.clone(), |input, edit| mutated(&input, index << 32 | round << 1 | edit));
            let outcome = std::panic::catch_unwind(|| check(&input));
            assert!(
                outcome.is_ok(),
                "seed {index}, round {round}: {:.2000}",
                input.escape_ascii().to_string()
            );
        }
    }
}
