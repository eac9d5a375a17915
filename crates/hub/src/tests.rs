use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread::{self, JoinHandle};

use disagg_core::ErrorKind;

use super::*;

const BODY: &str = r#"{"layers": 2}"#;

fn hub(variables: &[(&str, &str)]) -> Hub {
    let lookup = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_string());
    Hub::from_variables(lookup).unwrap()
}

/// What a hub answers when asked for `BODY`'s size, and then for its bytes.
fn file(body: &str) -> [String; 2] {
    let head = "HTTP/1.1 206 Partial Content\r\nConnection: close\r\nETag: \"e\"\r\nX-Repo-Commit: c";
    ["{", body].map(|body| format!("{head}\r\nContent-Range: bytes 0-0/{}\r\n\r\n{body}", BODY.len()))
}

/// A hub that gives each answer once and then goes away. It returns the requests' heads.
fn serve(home: &Path, answers: Vec<String>) -> (Hub, JoinHandle<Vec<String>>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}/", listener.local_addr().unwrap());
    let answer = move |answer: String| {
        let (mut stream, _) = listener.accept().unwrap();
        let lines = BufReader::new(&stream).lines().map(|line| line.unwrap());
        let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
        stream.write_all(answer.as_bytes()).unwrap();
        head
    };
    let server = thread::spawn(move || answers.into_iter().map(answer).collect());
    (hub(&[("HF_HOME", home.to_str().unwrap()), ("HF_ENDPOINT", &endpoint)]), server)
}

fn read(hub: &Hub) -> Result<String> {
    Ok(fs::read_to_string(hub.file("a/b", "config.json")?).unwrap())
}

#[test]
fn callers_that_start_together_share_one_download_with_the_saved_login() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "example\n").unwrap();
    let (hub, server) = serve(home.path(), file(BODY).into());
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(read(&hub).unwrap(), BODY));
        }
    });
    for head in server.join().unwrap() {
        assert!(head.starts_with("GET /a/b/resolve/main/config.json "), "{head}");
        assert!(head.contains("Bearer example"), "{head}");
    }
    assert!(home.path().join("hub/models--a--b/snapshots/c/config.json").is_file());
}

#[test]
fn a_bad_download_is_not_kept_and_the_next_call_fetches_it_again() {
    let home = tempfile::tempdir().unwrap();
    let proxys_page = "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n<html>".to_string();
    let (hub, _) = serve(home.path(), [&[proxys_page][..], &file(&BODY[..5]), &file(BODY)].concat());
    for words in ["etag is missing", "5 bytes came, of 13"] {
        let error = read(&hub).unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(words), "{error}");
    }
    assert_eq!(read(&hub).unwrap(), BODY);
}

#[test]
fn an_unknown_model_a_closed_port_and_a_silent_hub_are_each_named() {
    let home = tempfile::tempdir().unwrap();
    let (mut hub, server) = serve(home.path(), vec!["HTTP/1.1 404 Not Found\r\n\r\n".into()]);
    let error = read(&hub).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("HF_TOKEN"), "{error}");
    server.join().unwrap();
    assert!(read(&hub).unwrap_err().to_string().contains("refused"));

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    hub.endpoint = format!("http://{}", silent.local_addr().unwrap());
    hub.patience = Duration::from_millis(100);
    assert!(read(&hub).unwrap_err().to_string().contains("silent for 100ms"));
}

#[test]
fn the_variables_mean_what_they_do_to_python() {
    let cache = |variables| hub(variables).cache.path().clone();
    assert_eq!(cache(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "")]), Path::new("/x/huggingface/hub"));
    assert_eq!(cache(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "/h")]), Path::new("/h/hub"));
    assert_eq!(cache(&[("HF_HUB_CACHE", "/c"), ("HF_HOME", "/h")]), Path::new("/c"));
    assert_eq!(hub(&[("HF_TOKEN", "example")]).token.as_deref(), Some("example"));
    let offline =
        hub(&[("HF_HOME", "/h"), ("HF_HUB_OFFLINE", "True"), ("HF_ENDPOINT", "http://127.0.0.1:1")]);
    assert!(read(&offline).unwrap_err().to_string().contains("HF_HUB_OFFLINE"));
}

#[test]
fn a_mistyped_path_is_not_taken_for_an_id() {
    assert!(is_id("HuggingFaceTB/SmolLM2-135M-Instruct") && is_id("zai-org/GLM-4.7"));
    for path in ["", "model", "./model", "../model", "/model", "a/..", "a/b/c", "a/b?c", "models/config.json"]
    {
        assert!(!is_id(path), "{path}");
    }
}
