//! Files that change while they are mapped, and files that are written.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use phobos_gguf::{AtomicFile, ModelFile};

use crate::assert_refused;
use crate::folder::Folder;
use crate::gguf::{tiny, write_shards};

/// Gives the file an old time, so that the next write shows on any file system's clock.
fn age(path: &Path) {
    File::options().write(true).open(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
}

#[test]
#[cfg(unix)]
fn a_change_in_place_is_named_and_stays_an_error() {
    let changes: [fn(&Path); 2] = [
        |path| fs::write(path, fs::read(path).unwrap()).unwrap(),
        |path| File::options().write(true).open(path).unwrap().set_len(10).unwrap(),
    ];
    for change in changes {
        let (dir, folder) = (tempfile::tempdir().unwrap(), Folder::new("smollm"));
        let shards = write_shards(dir.path(), "a".as_ref());
        let (whole, weights) = (dir.path().join("whole.gguf"), folder.path().join("model.safetensors"));
        let pack = dir.path().join("game.pack");
        [&whole, &pack].iter().for_each(|path| tiny().write(path).unwrap());
        [&whole, &pack, &shards[2], &weights].iter().for_each(|path| age(path));
        for (file, changed) in [
            (ModelFile::open(&whole), &whole),
            (ModelFile::open_part(&pack, 0, u64::MAX), &pack),
            (ModelFile::open(&shards[0]), &shards[2]),
            (folder.open(), &weights),
        ] {
            let watch = file.unwrap().watch();
            drop(watch.guard().unwrap());
            change(changed);
            assert_refused(watch.clone().check(), &[changed.to_str().unwrap(), "changed"]);
            age(changed);
            assert_refused(watch.guard(), &[changed.to_str().unwrap(), "changed"]);
        }
    }
}

#[test]
fn a_rename_or_a_deletion_is_no_change() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model.gguf");
    tiny().write(&path).unwrap();
    age(&path);
    let identities = || Vec::from_iter(ModelFile::open(&path).unwrap().watch().identities());
    let (watch, first) = (ModelFile::open(&path).unwrap().watch(), identities());
    assert!(watch.identities().eq(first.clone()) && first[0].size == path.metadata().unwrap().len());
    tiny().write(&path).unwrap();
    assert_ne!(identities(), first);
    drop(watch.guard().unwrap());
    let buffer = ModelFile::from_bytes(fs::read(&path).unwrap()).unwrap();
    fs::remove_file(&path).unwrap();
    watch.check().unwrap();
    assert_eq!(buffer.watch().identities().len(), 0);
}

#[test]
#[cfg(target_os = "linux")]
fn a_writer_waits_for_the_guard_and_the_next_one_is_refused() {
    use std::os::unix::fs::MetadataExt;
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("model.gguf");
    tiny().write(&path).unwrap();
    let file = ModelFile::open(&path).unwrap();
    let (tensor, watch) = (file.tensor("second").unwrap(), file.watch());
    let (before, guard) = (tensor.bytes().to_vec(), watch.guard().unwrap());
    let inode = format!(":{} ", path.metadata().unwrap().ino());
    let is_leased = |state: &str| {
        let locks = fs::read_to_string("/proc/locks").unwrap_or_default();
        locks.lines().any(|lock| lock.contains(&inode) && lock.contains(state))
    };
    if !is_leased("LEASE") {
        // Without leases nothing keeps a writer waiting, and the guard promises only to notice its change.
        eprintln!("the file has no lease, so only the refusal is checked");
        drop(guard);
        drop(File::create(path).unwrap());
        return assert_refused(watch.guard(), &["model.gguf", "changed"]);
    }
    let writer = std::thread::spawn(move || drop(File::create(path).unwrap()));
    while !is_leased("BREAKING") {
        assert!(!writer.is_finished());
        std::thread::yield_now();
    }
    assert_eq!(tensor.bytes(), before);
    drop(guard);
    writer.join().unwrap();
    assert_refused(watch.guard(), &["model.gguf", "changed"]);
}

fn write(path: &Path, text: &str) {
    let mut file = AtomicFile::create(path).unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file.commit().unwrap();
}

#[test]
fn an_output_replaces_the_old_file_only_when_it_is_committed() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("out");
    write(&path, "old");
    AtomicFile::create(&path).unwrap().write_all(b"lost").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"old");
    write(&path, "new");
    assert_eq!((fs::read(&path).unwrap(), dir.path().read_dir().unwrap().count()), (b"new".into(), 1));
    assert!(AtomicFile::create(dir.path()).is_err());
}

#[test]
#[cfg(unix)]
fn an_output_keeps_links_and_modes() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let dir = tempfile::tempdir().unwrap();
    let [link, middle, target, plain, circle] =
        ["link", "middle", "target", "plain", "circle"].map(|name| dir.path().join(name));
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    symlink("middle", &link).unwrap();
    symlink(&target, &middle).unwrap();
    write(&link, "through a dangling link");
    fs::write(&plain, "").unwrap();
    assert_eq!(mode(&target), mode(&plain));
    for kept in [0o600, 0o666, 0o750] {
        fs::set_permissions(&target, fs::Permissions::from_mode(kept)).unwrap();
        write(&link, "again");
        assert_eq!((mode(&target), fs::read(&target).unwrap()), (kept, b"again".into()));
    }
    assert!(link.is_symlink() && middle.is_symlink());
    symlink("circle", &circle).unwrap();
    assert!(AtomicFile::create(&circle).is_err() && circle.is_symlink());
}

#[test]
#[cfg(unix)]
fn an_output_may_be_a_fifo_or_a_descriptor() {
    use std::os::fd::AsRawFd;
    let dir = tempfile::tempdir().unwrap();
    let (fifo, log) = (dir.path().join("fifo"), dir.path().join("log"));
    assert!(std::process::Command::new("mkfifo").arg(&fifo).status().unwrap().success());
    std::thread::scope(|scope| {
        scope.spawn(|| write(&fifo, "piped"));
        assert_eq!(fs::read(&fifo).unwrap(), b"piped");
    });
    let mut open = File::create(&log).unwrap();
    open.write_all(b"one ").unwrap();
    write(format!("/dev/fd/{}", open.as_raw_fd()).as_ref(), "two ");
    open.write_all(b"three").unwrap();
    assert_eq!(fs::read(&log).unwrap(), b"one two three");
}
