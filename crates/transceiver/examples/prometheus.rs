//! Moves a request, and shows what an operator can ask a rank: `/metrics`, `/status` and `/health`.
//!
//! It prints all three. Given an address, such as `127.0.0.1:9400`, it goes on to serve them there.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::time::Duration;

use disagg_transceiver::{Aux, DType, KvCacheManager, KvSlice, Model, Transceiver};
use metrics_exporter_prometheus::PrometheusBuilder;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The recorder must be there before a transceiver starts.
    let buckets = [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0];
    let metrics = PrometheusBuilder::new().set_buckets(&buckets)?.install_recorder()?;

    let model = Model::named("smollm2-135m", DType::Bf16)?;
    let builder = KvCacheManager::builder(&model).capacity_tokens(1024);
    let prefill = builder.clone().build()?;
    let decode = builder.build()?;
    let context = Transceiver::builder(&prefill).start_blocking()?;
    let generation = Transceiver::builder(&decode).start_blocking()?;
    let tx = context.send(&context.params().with_id(1), &prefill.allocate(1000)?)?;
    tx.send(KvSlice::all())?;
    tx.finish(Aux::first_token(42));
    generation.receive(tx.params(), decode.allocate(1000)?)?.wait()?;
    tx.wait()?;
    // A series of failures appears only with its first one.
    let unwanted = context.send(&context.params().with_id(2), &prefill.allocate(1)?)?;
    unwanted.cancel();

    let page = |path: &str| match (path, context.health()) {
        ("/metrics", _) => ("200 OK", metrics.render()),
        ("/status", _) => ("200 OK", serde_json::to_string_pretty(&context.snapshot()).unwrap_or_default()),
        ("/health", Ok(())) => ("200 OK", "healthy".into()),
        ("/health", Err(stuck)) => ("503 Service Unavailable", stuck.to_string()),
        _ => ("404 Not Found", String::new()),
    };
    for path in ["/metrics", "/status", "/health"] {
        println!("GET {path}\n{}\n", page(path).1);
    }

    // An engine would add these routes to the HTTP server that it has.
    let Some(address) = std::env::args().nth(1) else { return Ok(()) };
    for mut stream in TcpListener::bind(address)?.incoming().flatten() {
        stream.set_read_timeout(Some(Duration::from_secs(1)))?;
        let lines = BufReader::new((&stream).take(8192)).lines().map_while(Result::ok);
        let head = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join(" ");
        let (status, body) = page(head.split(' ').nth(1).unwrap_or_default());
        let _ = write!(stream, "HTTP/1.0 {status}\r\nContent-Type: text/plain; version=0.0.4\r\n\r\n{body}");
    }
    Ok(())
}
