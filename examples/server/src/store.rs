//! Recent responses, in memory, for later requests to refer to.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::guard::Scope;

/// What an entry takes beside its text: its key twice, and its share of the maps.
const ENTRY_BYTES: usize = 320;

/// Each half has its own capacity. A client refers to a conversation's every item for as long as it goes on, and
/// to whole conversations, which are far larger, only at their latest turn.
pub struct Store {
    /// The JSON of each item of output, by its id.
    pub items: Lru,
    /// The JSON list of each response's input and output, by its id.
    pub conversations: Lru,
}

impl Store {
    pub fn new(bytes: usize) -> Store {
        let half = || Lru { capacity: bytes / 2, entries: Mutex::default() };
        Store { items: half(), conversations: half() }
    }

    pub fn is_enabled(&self) -> bool {
        self.items.capacity > 0
    }
}

/// Texts up to a capacity in bytes. The least recently used go first.
pub struct Lru {
    capacity: usize,
    entries: Mutex<Entries>,
}

type Key = (Scope, String);

#[derive(Default)]
struct Entries {
    /// Each with the time of its last use.
    texts: HashMap<Key, (u64, Arc<str>)>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
    bytes: usize,
}

impl Entries {
    fn remove(&mut self, key: &Key) -> Option<Arc<str>> {
        let (used, text) = self.texts.remove(key)?;
        self.by_use.remove(&used);
        self.bytes -= text.len() + ENTRY_BYTES;
        Some(text)
    }

    fn insert(&mut self, key: Key, text: Arc<str>) {
        self.remove(&key);
        self.clock += 1;
        self.bytes += text.len() + ENTRY_BYTES;
        self.by_use.insert(self.clock, key.clone());
        self.texts.insert(key, (self.clock, text));
    }
}

impl Lru {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, scope: Scope, id: &str) -> Option<Arc<str>> {
        let (mut entries, key) = (self.lock(), (scope, id.to_string()));
        let text = entries.remove(&key)?;
        entries.insert(key, text.clone());
        Some(text)
    }

    /// A text that is larger than the capacity is not kept, and displaces nothing.
    pub fn put(&self, scope: Scope, id: &str, text: &str) {
        if text.len() + ENTRY_BYTES > self.capacity {
            return;
        }
        let (text, mut entries) = (text.into(), self.lock());
        entries.insert((scope, id.into()), text);
        while entries.bytes > self.capacity
            && let Some((_, oldest)) = entries.by_use.pop_first()
        {
            entries.remove(&oldest);
        }
    }
}
