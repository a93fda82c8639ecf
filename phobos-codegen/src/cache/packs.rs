//! Finds the packs: caches that were shipped with the program or the library, and are only read.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::FOLDER_NAME;

/// A game engine or an interpreter loads the library from a folder that is not its own, so both are searched.
pub(super) static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let (program, library) = (env::current_exe().ok(), file_of_this_code());
    let beside = program.iter().chain(&library).map(|file| file.with_file_name(FOLDER_NAME));
    let mut folders: Vec<PathBuf> = beside.chain(library.as_deref().and_then(installed)).collect();
    folders.dedup();
    folders
});

/// Where `make install` leaves the pack, if `file` is in a prefix's `bin` or `lib`, or one folder further down.
fn installed(file: &Path) -> Option<PathBuf> {
    let folder =
        file.ancestors().take(3).find(|folder| folder.ends_with("bin") || folder.ends_with("lib"))?;
    Some(folder.with_file_name("share").join("phobos").join(FOLDER_NAME))
}

/// `dladdr` gives the name under which the file was opened, which may be relative to a former working folder.
#[cfg(unix)]
fn file_of_this_code() -> Option<PathBuf> {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let here = file_of_this_code as *const () as usize;
    std::fs::read("/proc/self/maps").ok()?.split(|&byte| byte == b'\n').find_map(|line| {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let mut bounds = str::from_utf8(fields).ok()?.split(['-', ' ']);
        let mut bound = || usize::from_str_radix(bounds.next()?, 16).ok();
        (bound()?..bound()?).contains(&here).then(|| OsStr::from_bytes(path).into())
    })
}

#[cfg(windows)]
fn file_of_this_code() -> Option<PathBuf> {
    use std::ffi::OsString;
    use std::os::windows::ffi::OsStringExt;

    const LONGEST_PATH: u32 = 32_768;
    unsafe extern "C" {
        /// The linker puts this at the start of each module, which is what a module's handle points to.
        static __ImageBase: u8;
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetModuleFileNameW(module: *const u8, name: *mut u16, capacity: u32) -> u32;
    }

    let mut name = vec![0; LONGEST_PATH as usize];
    // SAFETY: the module is this one, and the call writes no more than the capacity.
    let length = unsafe { GetModuleFileNameW(&raw const __ImageBase, name.as_mut_ptr(), LONGEST_PATH) };
    (length > 0).then(|| OsString::from_wide(&name[..length as usize]).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_installed_file_finds_the_pack_of_its_prefix() {
        for file in ["bin/phobos", "lib/libphobos.so", "lib/phobos-runtime/libphobos.so"] {
            let pack = installed(&Path::new("/lib/opt").join(file));
            assert_eq!(pack, Some("/lib/opt/share/phobos/kernel-cache".into()));
        }
        assert_eq!(installed("/lib/opt/game/libphobos.so".as_ref()), None);
    }
}
