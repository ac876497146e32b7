//! What is sent to S3, where a real server would not show it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::channel;

use relume_protocol::config::S3;

use crate::{Access, StoreError};

#[test]
fn an_upload_that_is_called_off_is_aborted_and_each_request_has_the_session_token() {
    let (listener, (heard, requests)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let keys = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&keys, "id\nsecret\nsession\n").unwrap();
    let endpoint = Some(format!("http://{}", listener.local_addr().unwrap()));
    std::thread::spawn(move || {
        for mut stream in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            heard.send(Vec::from_iter(lines.take_while(|line| !line.is_empty()))).unwrap();
            let body =
                "<InitiateMultipartUploadResult><UploadId>seven</UploadId></InitiateMultipartUploadResult>";
            write!(
                stream,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            )
            .unwrap();
        }
    });
    let settings = S3 { endpoint, region: None, keys_file: Some(keys.path().into()) };
    let bucket =
        Access::new(vec!["s3://saves/relume".parse().unwrap()], &settings).unwrap().open().unwrap().remove(0);

    let uploaded = bucket.upload("large", std::io::repeat(0).take(1 << 30), 1 << 30, &|| false);
    assert_eq!(uploaded, Err(StoreError::Local("the copy was called off".into())));
    let requests = Vec::from_iter(requests.try_iter());
    assert_eq!(
        Vec::from_iter(requests.iter().map(|lines| &lines[0])),
        ["POST /saves/relume/large?uploads= HTTP/1.1", "DELETE /saves/relume/large?uploadId=seven HTTP/1.1"]
    );
    assert!(requests.iter().all(|lines| lines.contains(&"x-amz-security-token: session".into())));
}
