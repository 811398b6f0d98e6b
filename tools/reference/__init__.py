"""What pptrain is compared with: transformers and PEFT."""
