//! Noticing that a mapped file has been changed in place, and keeping writers away while it is read.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use crate::bytes::{Bytes, open_regular};
use crate::{Error, Result};

/// How long a reader waits for a program that has opened the file for writing to change it or close it.
const WRITER_WAIT: Duration = Duration::from_secs(1);

/// What the file system knows a file and its version by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct FileIdentity {
    /// The file system's device; 0 on Windows.
    pub device: u64,
    /// The file's number on it; 0 on Windows.
    pub inode: u64,
    /// Its length in bytes.
    pub size: u64,
    /// When it was last written, in nanoseconds since 1970.
    pub modified: i128,
    /// When it was created, likewise, or 0 if that is not recorded. Inode numbers are reused.
    pub created: i128,
}

impl FileIdentity {
    fn of(metadata: &fs::Metadata) -> Self {
        #[cfg(unix)]
        let (device, inode) = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino())
        };
        #[cfg(not(unix))]
        let (device, inode) = (0, 0);
        let nanoseconds = |time: io::Result<SystemTime>| {
            time.map_or(0, |time| match time.duration_since(SystemTime::UNIX_EPOCH) {
                Ok(after) => after.as_nanos() as i128,
                Err(before) => -(before.duration().as_nanos() as i128),
            })
        };
        let (modified, created) = (nanoseconds(metadata.modified()), nanoseconds(metadata.created()));
        Self { device, inode, size: metadata.len(), modified, created }
    }
}

/// The files that a [`ModelFile`](crate::ModelFile) has mapped, as they were when it opened them. Cloning it
/// is cheap.
///
/// A file that is renamed, deleted, or replaced by a rename has not changed: the mapping keeps the old one.
#[derive(Clone, Debug, Default)]
pub struct Watch(Arc<[Arc<Watched>]>);

impl Watch {
    /// Maps a file. The guard covers the reading of its header.
    pub(crate) fn map(path: &Path) -> Result<(Bytes, ReadGuard)> {
        let open = || {
            let file = open_regular(path)?;
            let identity = FileIdentity::of(&file.metadata()?);
            let bytes = Bytes::map(&file)?;
            let (changed, readers) = Default::default();
            Ok((bytes, Watched { path: path.into(), file, identity, changed, readers }))
        };
        let (bytes, watched) = open().map_err(|cause| Error::io(path, cause))?;
        Ok((bytes, Watch([Arc::new(watched)].into()).guard()?))
    }

    pub(crate) fn join<'a>(watches: impl Iterator<Item = &'a Watch>) -> Watch {
        Watch(watches.flat_map(|watch| watch.0.iter().cloned()).collect())
    }

    /// Each file's identity when it was opened, in the order of the shards. A buffer has none.
    pub fn identities(&self) -> impl ExactSizeIterator<Item = FileIdentity> {
        self.0.iter().map(|file| file.identity)
    }

    /// Fails, naming the file, if the size or time of one has ever been seen to change.
    pub fn check(&self) -> Result<()> {
        self.0.iter().try_for_each(|file| file.check())
    }

    /// Checks the files, and keeps them from being cut or written until the guard is dropped.
    ///
    /// On Linux the guard is a read lease, so a program that opens one for writing waits, for up to the
    /// system's `lease-break-time` of 45 s. There is no lease on another user's file, on one that is kept open
    /// for writing, or on some network file systems, and then this is only a [`check`](Self::check). Windows
    /// lets nobody cut a mapped file.
    pub fn guard(&self) -> Result<ReadGuard> {
        self.0.iter().for_each(|file| file.enter());
        let guard = ReadGuard(self.clone());
        self.check().map(|()| guard)
    }
}

/// From [`Watch::guard`].
#[derive(Debug)]
#[must_use = "the files are guarded only until this is dropped"]
pub struct ReadGuard(pub(crate) Watch);

impl Drop for ReadGuard {
    fn drop(&mut self) {
        self.0.0.iter().for_each(|file| file.leave());
    }
}

#[derive(Debug)]
struct Watched {
    path: PathBuf,
    file: File,
    identity: FileIdentity,
    changed: AtomicBool,
    readers: Mutex<Readers>,
}

#[derive(Debug, Default)]
struct Readers {
    count: usize,
    /// Whether the latest request for a lease was granted.
    leased: bool,
}

impl Watched {
    fn check(&self) -> Result<()> {
        let now = FileIdentity::of(&self.file.metadata().map_err(|cause| Error::io(&self.path, cause))?);
        if (now.size, now.modified) != (self.identity.size, self.identity.modified) {
            self.changed.store(true, Relaxed);
        }
        if self.changed.load(Relaxed) {
            return Err(Error::invalid(&self.path, "the file was changed while in use: load it again"));
        }
        Ok(())
    }

    fn enter(&self) {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        readers.count += 1;
        if readers.count > 1 {
            return;
        }
        // A lease that was granted before is refused only for a new writer, which may be about to cut the file.
        let (was_leased, start) = (readers.leased, Instant::now());
        loop {
            readers.leased = set_lease(&self.file, true);
            if readers.leased || !was_leased || self.check().is_err() || start.elapsed() > WRITER_WAIT {
                return;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    fn leave(&self) {
        let mut readers = self.readers.lock().unwrap_or_else(PoisonError::into_inner);
        readers.count -= 1;
        if readers.count == 0 && readers.leased {
            set_lease(&self.file, false);
        }
    }
}

/// Takes or releases a read lease, and says whether that worked.
#[cfg(target_os = "linux")]
fn set_lease(file: &File, take: bool) -> bool {
    use std::os::fd::AsRawFd;
    const F_SETSIG: libc::c_int = 10;
    let fcntl = |command: libc::c_int, argument: libc::c_int| {
        // SAFETY: the descriptor is open, and each of these commands takes an integer.
        unsafe { libc::fcntl(file.as_raw_fd(), command, argument) == 0 }
    };
    if !take {
        return fcntl(libc::F_SETLEASE, libc::F_UNLCK);
    }
    // A writer's arrival is signalled to the descriptor's owner, and the usual SIGIO would kill the host. Taking
    // the lease makes this process the owner, so until that is undone the signal is one that is ignored.
    let taken = fcntl(F_SETSIG, libc::SIGURG) && fcntl(libc::F_SETLEASE, libc::F_RDLCK);
    if taken {
        fcntl(libc::F_SETOWN, 0);
    }
    taken
}

#[cfg(not(target_os = "linux"))]
fn set_lease(_: &File, _: bool) -> bool {
    false
}
