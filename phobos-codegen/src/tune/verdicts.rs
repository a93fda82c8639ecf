//! Remembers whether a kernel is worth using on a card, for callers that time it themselves.

use phobos_ir::Request;
use phobos_ir::device::DeviceInfo;
use serde_json::{Value, json};

use crate::cache::Key;
use crate::{Compiler, Error};

impl Compiler {
    /// What [`Compiler::remember_verdict`] was last told of this kernel on this kind of card.
    #[doc(hidden)]
    pub fn recall_verdict(&self, request: &Request, card: &DeviceInfo) -> Result<Option<bool>, Error> {
        let body = self.cache.find_winner(&key(request, card)?);
        Ok(body.and_then(|body| serde_json::from_str::<Value>(&body).ok()?["wins"].as_bool()))
    }

    /// `name` is for listings of the cache.
    #[doc(hidden)]
    pub fn remember_verdict(
        &self,
        request: &Request,
        card: &DeviceInfo,
        name: &str,
        wins: bool,
    ) -> Result<(), Error> {
        self.cache.store(&key(request, card)?, &json!({ "name": name, "wins": wins }).to_string());
        Ok(())
    }
}

fn key(request: &Request, card: &DeviceInfo) -> Result<Key, Error> {
    let place = json!([card.name, card.multiprocessors]);
    Ok(Key::winner(&format!("{place}\0{}", request.load()?.identity()), card.chip))
}
