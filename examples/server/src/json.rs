//! Writes JSON whose large parts never become a `Value`, which takes some thirty times the room of its text.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

/// An object's members, and then one more: its name and its value.
pub struct Extended<T>(pub Value, pub &'static str, pub T);

impl<T: Serialize> Serialize for Extended<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        for (name, value) in self.0.as_object().into_iter().flatten() {
            object.serialize_entry(name, value)?;
        }
        object.serialize_entry(self.1, &self.2)?;
        object.end()
    }
}

/// A list whose items are made as it is written.
pub struct Lazy<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

pub fn text(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("every key is a string")
}

pub fn raw(value: impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(&value).expect("every key is a string")
}
