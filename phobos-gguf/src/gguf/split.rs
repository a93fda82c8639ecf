//! Joins the shards of a split GGUF, named `NAME-00001-of-00003.gguf` and so on. The first holds the metadata.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::Path;

use super::reader::read;
use crate::bytes::Bytes;
use crate::{Error, ModelFile, Result, Watch};

pub(crate) fn open(path: &Path) -> Result<ModelFile> {
    let opened = open_one(path)?;
    let count = opened.optional::<usize>("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(opened);
    }
    let names =
        path.file_name().and_then(shard_names).filter(|names| names.len() == count).ok_or_else(|| {
            opened.invalid(format!(
                "this is one of {count} shards, but the others cannot be found unless its name ends like \
             `-00001-of-{count:05}.gguf`"
            ))
        })?;

    let mut shards = Vec::with_capacity(count);
    for (index, name) in names.iter().enumerate() {
        let shard_path = path.with_file_name(name);
        let place = format!("shard {} of {count}", index + 1);
        let shard = match if shard_path == path { Ok(opened.clone()) } else { open_one(&shard_path) } {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
                return Err(Error::io(
                    &shard_path,
                    std::io::Error::new(cause.kind(), format!("{place} is missing")),
                ));
            }
            result => result?,
        };
        let (its_index, its_count) = (shard.get::<u32>("split.no")?, shard.get::<usize>("split.count")?);
        if (its_index as usize, its_count) != (index, count) {
            let actual = u64::from(its_index) + 1;
            return Err(
                shard.invalid(format!("it is named as {place}, but holds shard {actual} of {its_count}"))
            );
        }
        shards.push(shard);
    }

    let tensors: Vec<_> = shards.iter().flat_map(ModelFile::tensors).cloned().collect();
    let promised = shards[0].optional("split.tensors.count")?.unwrap_or(tensors.len());
    if promised != tensors.len() {
        return Err(opened.invalid(format!("the shards hold {} tensors of {promised}", tensors.len())));
    }
    let watches: Vec<_> = shards.iter().map(ModelFile::watch).collect();
    drop(opened);
    let mut metadata = shards.swap_remove(0).into_metadata();
    metadata.retain(|key, _| !key.starts_with("split."));
    ModelFile::new(path, metadata, tensors, Watch::join(watches.iter()))
}

/// A GGUF that is no file of its own, and so has no other shards beside it.
pub(crate) fn open_embedded(name: &Path, bytes: &Bytes, watch: &Watch) -> Result<ModelFile> {
    let file = parse(name, bytes, watch)?;
    match file.optional::<usize>("split.count")? {
        Some(count @ 2..) => Err(file.unsupported(format!(
            "this is one of {count} shards, and a model in a buffer or a pack must be a single GGUF"
        ))),
        _ => Ok(file),
    }
}

fn open_one(path: &Path) -> Result<ModelFile> {
    let (bytes, guard) = Watch::map(path)?;
    parse(path, &bytes, &guard.0)
}

fn parse(path: &Path, bytes: &Bytes, watch: &Watch) -> Result<ModelFile> {
    let (metadata, tensors) = read(path, bytes)?;
    ModelFile::new(path, metadata, tensors, watch.clone())
}

/// The names of all the shards, in order, if `name` is that of one shard of a split GGUF.
pub fn shard_names(name: &OsStr) -> Option<Vec<OsString>> {
    let bytes = name.as_encoded_bytes();
    let (stem, suffix) = bytes.split_at(bytes.len().checked_sub("-00001-of-00003.gguf".len())?);
    let suffix = str::from_utf8(suffix).ok().filter(|suffix| suffix.is_ascii())?;
    let (numbers, extension) = suffix.split_at("-00001-of-00003".len());
    let (index, count) = numbers.strip_prefix('-')?.split_once("-of-")?;
    let (index, count) = (index.parse::<u16>().ok()?, count.parse::<u16>().ok()?);
    if !(1..=count).contains(&index) || !extension.eq_ignore_ascii_case(".gguf") {
        return None;
    }
    // SAFETY: `stem` is an `OsStr`'s own bytes, cut just before an ASCII character.
    let stem = unsafe { OsStr::from_encoded_bytes_unchecked(stem) };
    let name = |index| [stem, format!("-{index:05}-of-{count:05}{extension}").as_ref()].into_iter().collect();
    Some((1..=count).map(name).collect())
}
