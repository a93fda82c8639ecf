//! Drafts that a reply goes on as its last few tokens did where they appeared before.

/// The tokens that are hashed to find earlier places.
const KEY: usize = 3;
const BUCKETS: usize = 1 << 12;
/// The earlier places that are compared, from the latest back.
const MAX_TRIES: usize = 16;
/// A match must be between these lengths to be trusted, as drafts have fared lately.
const MIN_TRUSTED: usize = KEY + 1;
const MAX_DOUBTED: usize = 16;

pub(super) struct Lookup {
    /// A place is the number of tokens up to a key's end, and 0 is none. This is each bucket's latest.
    latest: Vec<u32>,
    /// By place, the one before it in its bucket.
    earlier: Vec<u32>,
    /// The place whose preceding tokens best match the sequence's last, and how many of them do.
    source: usize,
    matched: usize,
    trusted: usize,
}

impl Lookup {
    /// Has room for `more` tokens after the prompt.
    pub fn new(prompt: &[u32], more: usize) -> Lookup {
        let mut earlier = Vec::with_capacity(prompt.len() + more + 1);
        earlier.resize(KEY, 0);
        let mut lookup =
            Lookup { latest: vec![0; BUCKETS], earlier, source: 0, matched: 0, trusted: MIN_TRUSTED };
        lookup.follow(prompt);
        lookup
    }

    /// Takes in the sequence as it has grown.
    pub fn follow(&mut self, tokens: &[u32]) {
        for place in self.earlier.len()..=tokens.len() {
            let mix = |hash: u32, &token: &u32| (hash ^ token).wrapping_mul(0x9E37_79B1);
            let bucket = tokens[place - KEY..place].iter().fold(0, mix) >> (32 - BUCKETS.ilog2());
            self.earlier.push(std::mem::replace(&mut self.latest[bucket as usize], place as u32));
        }
        let before = |&place: &usize| self.earlier.get(place).map(|&at| at as usize).filter(|&at| at > 0);
        self.matched = 0;
        for place in std::iter::successors(before(&tokens.len()), before).take(MAX_TRIES) {
            let pairs = tokens[..place].iter().rev().zip(tokens.iter().rev());
            let matched = pairs.take(2 * MAX_DOUBTED).take_while(|(then, now)| then == now).count();
            if matched > self.matched {
                (self.source, self.matched) = (place, matched);
            }
        }
    }

    pub fn is_sure(&self) -> bool {
        self.matched >= self.trusted
    }

    /// Whether one more token could make it sure.
    pub fn is_nearly_sure(&self) -> bool {
        self.matched + 1 >= self.trusted
    }

    /// The draft, without end: one that reaches the present repeats itself.
    pub fn draft<'a>(&self, tokens: &'a [u32]) -> impl Iterator<Item = u32> + 'a {
        tokens[self.source..].iter().copied().cycle()
    }

    /// A pass with drafts costs more than a plain one, so it takes two right drafts to count as a gain.
    pub fn learn(&mut self, accepted: usize) {
        let trusted = if accepted >= 2 { self.trusted - 1 } else { self.trusted + 2 };
        self.trusted = trusted.clamp(MIN_TRUSTED, MAX_DOUBTED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str) -> Option<String> {
        let tokens: Vec<u32> = text.bytes().map(u32::from).collect();
        let lookup = Lookup::new(&tokens, 0);
        lookup.is_sure().then(|| lookup.draft(&tokens).take(5).map(|token| token as u8 as char).collect())
    }

    #[test]
    fn the_longest_match_is_continued_and_then_the_latest() {
        assert_eq!(draft("a cat sat; the cat flew; a cat").as_deref(), Some(" sat;"));
        assert_eq!(draft("a cat sat; the cat flew; my cat").as_deref(), Some(" flew"));
        assert_eq!(draft("ababab").as_deref(), Some("ababa"));
        assert_eq!(["", "ab", "abcxabc"].map(draft), [None, None, None]);
    }
}
