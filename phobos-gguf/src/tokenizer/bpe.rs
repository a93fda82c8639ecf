//! Byte-level byte-pair encoding of one piece.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

/// The character that stands for each byte in a vocabulary. Visible Latin-1 characters stand for themselves,
/// and the other bytes take the characters from U+0100 on, in order.
const BYTE_CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let (mut byte, mut spare) = (0, 0x100);
    while byte < 256 {
        let visible = matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
        chars[byte as usize] = char::from_u32(if visible { byte } else { spare }).unwrap();
        spare += !visible as u32;
        byte += 1;
    }
    chars
};

const CHAR_BYTES: [Option<u8>; 0x144] = {
    let mut bytes = [None; 0x144];
    let mut byte = 0;
    while byte < 256 {
        bytes[BYTE_CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(super) fn byte_char(byte: u8) -> char {
    BYTE_CHARS[usize::from(byte)]
}

/// The bytes that a vocabulary entry spells, unless it has a character that stands for no byte.
pub(super) fn spelled_bytes(token: &str) -> Option<Vec<u8>> {
    token.chars().map(|char| *CHAR_BYTES.get(char as usize)?).collect()
}

#[derive(Clone, Copy)]
struct Merge {
    rank: u32,
    token: u32,
}

pub(super) struct Bpe {
    /// A vocabulary trained without the full alphabet lacks some bytes; SmolLM2's lacks 21.
    byte_tokens: [Option<u32>; 256],
    merges: HashMap<(u32, u32), Merge>,
}

/// A token in a doubly linked list. One that was merged into its left neighbour has no `token`.
#[derive(Clone, Copy)]
struct Symbol {
    token: Option<u32>,
    previous: usize,
    next: usize,
}

impl Bpe {
    /// `merges` are in order of priority, each two tokens with a space between. Fails with the first that
    /// is not.
    pub(super) fn new<'a>(ids: &HashMap<&str, u32>, merges: &'a [String]) -> Result<Self, &'a str> {
        let mut table = HashMap::with_capacity(merges.len());
        let mut joined = String::new();
        for (rank, merge) in (0..).zip(merges) {
            let (left, right) = merge.split_once(' ').ok_or(merge.as_str())?;
            joined.clear();
            joined.extend([left, right]);
            // A vocabulary that was cut down keeps merges that can no longer apply.
            if let [Some(&left), Some(&right), Some(&token)] =
                [left, right, &joined].map(|text| ids.get(text))
            {
                table.entry((left, right)).or_insert(Merge { rank, token });
            }
        }
        let byte_tokens = BYTE_CHARS.map(|char| ids.get(&*char.encode_utf8(&mut [0; 4])).copied());
        Ok(Self { byte_tokens, merges: table })
    }

    /// Appends the tokens of `piece`, in O(n log n): always the best-ranked pair next, leftmost first.
    pub(super) fn encode(&self, piece: &[u8], out: &mut Vec<u32>) {
        let tokens = piece.iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)]);
        let symbol = |(at, token): (usize, u32)| Symbol {
            token: Some(token),
            previous: at.wrapping_sub(1),
            next: at + 1,
        };
        let mut symbols: Vec<_> = tokens.enumerate().map(symbol).collect();

        let merge_at = |symbols: &[Symbol], at: usize| {
            let left = symbols.get(at)?;
            self.merges.get(&(left.token?, symbols.get(left.next)?.token?)).copied()
        };
        let candidate = |symbols: &[Symbol], at| Some(Reverse((merge_at(symbols, at)?.rank, at)));
        let mut queue: BinaryHeap<_> = (0..symbols.len()).filter_map(|at| candidate(&symbols, at)).collect();

        while let Some(Reverse((rank, at))) = queue.pop() {
            // The entry is stale if either token has been merged since it was queued.
            let Some(merge) = merge_at(&symbols, at).filter(|merge| merge.rank == rank) else { continue };
            let Symbol { previous, next: absorbed, .. } = symbols[at];
            let next = symbols[absorbed].next;
            symbols[absorbed].token = None;
            symbols[at] = Symbol { token: Some(merge.token), previous, next };
            if let Some(following) = symbols.get_mut(next) {
                following.previous = at;
            }
            queue.extend([previous, at].into_iter().filter_map(|at| candidate(&symbols, at)));
        }
        out.extend(symbols.iter().filter_map(|symbol| symbol.token));
    }
}
