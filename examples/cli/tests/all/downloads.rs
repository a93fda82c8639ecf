//! Downloads, from a hub of our own on the loopback interface.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;

use crate::{Home, Outcome, reference};

const COMMIT: &str = "0123456789abcdef";

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    /// Each request's line and headers, in lower case.
    requests: Vec<String>,
    /// Hangs up once a response has reached this byte of its file.
    cut_at: Option<usize>,
    ignores_ranges: bool,
    corrupts: bool,
    /// The address that downloads are redirected to.
    storage: Option<String>,
}

struct Hub {
    url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    /// Serves `acme/tiny` with these files, each holding its own name many times.
    fn new(names: &[&str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let files = names.iter().map(|name| (name.to_string(), name.repeat(100).into_bytes())).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let served = state.clone();
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| served.lock().unwrap().respond(stream.unwrap()))
        });
        Self { url, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn phobos(&self, home: &Home, line: &str) -> Command {
        let mut command = home.phobos(line);
        command.env("HF_ENDPOINT", format!("{}/", self.url));
        command
    }

    fn pull(&self, home: &Home, name: &str) -> PathBuf {
        self.phobos(home, "pull").arg(name).succeeds().trim_end().into()
    }
}

impl State {
    fn respond(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let (path, request) = (lines[0].split(' ').nth(1).unwrap(), lines.join("\n").to_ascii_lowercase());
        let range = request
            .lines()
            .find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        self.requests.push(request);
        let mut send = |status: &str, body: &[u8], sent: usize| {
            write!(
                stream,
                "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
                body.len()
            )
            .unwrap();
            stream.write_all(&body[..sent.min(body.len())]).unwrap();
        };

        if path.starts_with("/api/models/acme/tiny/") {
            let entry = |(name, bytes): (&String, &Vec<u8>)| {
                let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
                let sha256: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
                json!({"rfilename": name, "lfs": name.ends_with(".gguf").then(|| json!({"sha256": sha256}))})
            };
            let listing = json!({"sha": COMMIT, "siblings": Vec::from_iter(self.files.iter().map(entry))});
            return send("200 OK", listing.to_string().as_bytes(), usize::MAX);
        }
        let name =
            path.strip_prefix(&format!("/acme/tiny/resolve/{COMMIT}/")).map(|name| name.replace("%20", " "));
        let Some(mut bytes) = name.and_then(|name| self.files.get(&name)).cloned() else {
            return send("404 Not Found", b"", 0);
        };
        if let Some(storage) = &self.storage {
            return send(&format!("302 Found\r\nLocation: {storage}{path}"), b"", 0);
        }
        bytes[0] ^= u8::from(self.corrupts);
        let (status, start) = match range {
            Some(start) if !self.ignores_ranges => ("206 Partial Content", start),
            _ => ("200 OK", 0),
        };
        send(status, &bytes[start..], self.cut_at.unwrap_or(usize::MAX).saturating_sub(start));
    }
}

fn visible_files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

#[test]
fn a_named_model_is_downloaded_once_and_then_works_offline() {
    let (home, hub) = (Home::new(), Hub::new(&[]));
    hub.state().files.insert("tiny model.gguf".into(), fs::read(reference("llama.gguf")).unwrap());
    let flags = "--device cpu --temp 0 -n 8 cat";
    let expected = home.phobos(&format!("run -m tiny.gguf {flags}")).succeeds();
    let (output, notes) = hub.phobos(&home, &format!("run -m acme/tiny {flags}")).streams();
    assert!(output == expected && notes.contains("downloading tiny model.gguf"), "{notes}");
    assert_eq!(home.phobos(&format!("run -m acme/tiny {flags}")).succeeds(), expected);
}

#[test]
fn a_folder_gets_only_the_files_that_are_read() {
    let needed = [
        "config.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
        "tokenizer.json",
    ];
    let others = ["README.md", "consolidated.safetensors", "onnx/model.safetensors", "tiny.gguf"];
    let (home, hub) = (Home::new(), Hub::new(&[needed, others].concat()));
    let folder = hub.pull(&home, "acme/tiny");
    assert!(folder.starts_with(home.path(".phobos/models")));
    assert_eq!(visible_files(&folder), needed);
}

#[test]
fn a_quant_selects_one_model_with_all_its_shards() {
    let shards = ["t-Q8_0-00001-of-00002.gguf", "t-Q8_0-00002-of-00002.gguf"];
    let others = ["t-BF16.gguf", "t.f16.gguf", "mmproj-F16.gguf", "t-Q4_K_M.gguf", "t-UD-Q4_K_M.gguf"];
    let nested = shards.map(|name| format!("Q8_0/{name}"));
    let (home, hub) = (Home::new(), Hub::new(&[&others[..], &[&nested[0], &nested[1]]].concat()));
    for (quant, file) in [("F16", others[1]), ("q4_k_m", others[3]), ("UD-Q4_K_M", others[4])] {
        assert_eq!(
            fs::read_to_string(hub.pull(&home, &format!("acme/tiny:{quant}"))).unwrap(),
            file.repeat(100)
        );
    }
    assert_eq!(visible_files(hub.pull(&home, "acme/tiny:Q8_0").parent().unwrap()), shards);
    hub.phobos(&home, "pull acme/tiny:Q2_K").is_refused(&[
        "acme/tiny:Q2_K",
        "no GGUF file matches",
        "t-Q4_K_M",
    ]);
    hub.phobos(&home, "pull acme/tiny").is_refused(&["several", "t-Q8_0"]);
    hub.state().files.remove(&nested[1]);
    hub.phobos(&Home::new(), "pull acme/tiny:Q8_0").is_refused(&[shards[1]]);
}

#[test]
fn an_interrupted_download_resumes_or_restarts() {
    for ignores_ranges in [false, true] {
        let (home, hub) = (Home::new(), Hub::new(&["t.gguf"]));
        hub.state().cut_at = Some(250);
        hub.phobos(&home, "pull acme/tiny --model-dir store").is_refused(&["t.gguf", "resume"]);
        assert_eq!(visible_files(&home.path("store/acme/tiny@0123456789ab")), ["t.gguf.part"]);

        hub.state().cut_at = None;
        hub.state().ignores_ranges = ignores_ranges;
        let path = hub.phobos(&home, "pull acme/tiny --model-dir store").succeeds();
        assert_eq!(fs::read_to_string(home.path(path.trim_end())).unwrap(), "t.gguf".repeat(100));
        assert!(hub.state().requests.last().unwrap().contains("range: bytes=249-"));
    }
}

#[test]
#[cfg(unix)]
fn a_download_that_is_killed_or_fills_the_disk_resumes() {
    let (hub, contents) = (Hub::new(&[]), "weights ".repeat(500));
    hub.state().files.insert("t.gguf".into(), contents.clone().into());
    for is_killed in [false, true] {
        let home = Home::new();
        let mut pull = home.phobos_without_room("pull acme/tiny --model-dir store", is_killed);
        pull.env("HF_ENDPOINT", &hub.url);
        if is_killed {
            assert_eq!(pull.output().unwrap().status.code(), None);
        } else {
            pull.is_refused(&["t.gguf", "File too large"]);
        }
        assert_eq!(visible_files(&home.path("store/acme/tiny@0123456789ab")), ["t.gguf.part"]);

        let path = hub.phobos(&home, "pull acme/tiny --model-dir store").succeeds();
        assert_eq!(fs::read_to_string(home.path(path.trim_end())).unwrap(), contents);
        assert!(hub.state().requests.last().unwrap().contains("range: bytes="));
    }
}

#[test]
fn a_corrupt_download_is_discarded() {
    let (home, hub) = (Home::new(), Hub::new(&["t.gguf"]));
    hub.state().corrupts = true;
    hub.phobos(&home, "pull acme/tiny").is_refused(&["t.gguf", "checksum"]);
    hub.state().corrupts = false;
    assert_eq!(fs::read_to_string(hub.pull(&home, "acme/tiny")).unwrap(), "t.gguf".repeat(100));
}

#[test]
fn the_token_goes_to_the_hub_and_not_to_its_storage() {
    let (hub, storage) = (Hub::new(&["t.gguf"]), Hub::new(&["t.gguf"]));
    hub.state().storage = Some(storage.url.replace("127.0.0.1", "localhost"));
    hub.phobos(&Home::new(), "pull acme/tiny").env("HF_TOKEN", "example\r\n").succeeds();
    let has_token =
        |hub: &Hub| Vec::from_iter(hub.state().requests.iter().map(|text| text.contains("bearer example")));
    assert_eq!((has_token(&hub), has_token(&storage)), (vec![true, true], vec![false]));
}

#[test]
fn unknown_repositories_and_escaping_names_are_refused() {
    let (home, hub) = (Home::new(), Hub::new(&["../t.gguf"]));
    hub.phobos(&home, "pull acme/absent").is_refused(&["acme/absent", "404", "HF_TOKEN"]);
    hub.phobos(&home, "pull acme/tiny").is_refused(&["../t.gguf", "outside"]);
    assert!(!home.path(".phobos").exists());
}
