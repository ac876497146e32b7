fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/frame.proto");
    prost_build::compile_fds(protox::compile(["frame.proto"], ["proto"])?)?;
    Ok(())
}
